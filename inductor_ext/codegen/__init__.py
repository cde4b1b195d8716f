"""Generates the source text of one choice."""
