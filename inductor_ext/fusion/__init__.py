"""Finds the scheduler nodes that one kernel could replace. Builds and times nothing."""
