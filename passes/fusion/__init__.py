"""Decides which ops run together, as one kernel."""
