"""Patterns in the graph or in the schedule, one module each."""
