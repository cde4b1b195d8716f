"""Graph patterns, one module each."""
