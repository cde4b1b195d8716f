"""Rewrites of the FX graph before it is lowered."""
