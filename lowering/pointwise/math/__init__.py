"""Special functions and activations, written in Inductor's `ops`."""
