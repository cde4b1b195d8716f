"""Generates, builds, runs, times and compares candidates outside the graph."""
