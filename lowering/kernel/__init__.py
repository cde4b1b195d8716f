"""Lowerings of the ops that have templates."""
