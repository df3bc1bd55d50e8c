"""Reads and builds the ops of a GPU kernel."""
