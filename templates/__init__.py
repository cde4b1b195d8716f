"""Kernels and the rules for when each applies. Nothing here knows about ATen."""
