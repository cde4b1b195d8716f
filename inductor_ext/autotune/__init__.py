"""Decides which choice runs: ranks, times, verifies and caches."""
