"""Patterns over the graph of ATen ops."""
