"""Lowerings that change where, or in which order, a tensor is stored."""
