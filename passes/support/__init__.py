"""What the passes share: analyses, IR builders, and the tables and rules that they consult."""
