"""Analyses that derive facts from the IR without changing it."""
