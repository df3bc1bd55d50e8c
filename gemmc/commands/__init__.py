"""The commands `gemmc` and `gemmc-opt`."""
