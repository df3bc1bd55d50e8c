"""`gemmc.export`, and the three files that it writes."""
