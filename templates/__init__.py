"""Kernels and their configs. Nothing here knows about ATen."""
