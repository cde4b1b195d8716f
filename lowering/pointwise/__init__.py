"""Lowerings of pointwise ops, which then fuse into our templates and into Inductor's kernels."""
