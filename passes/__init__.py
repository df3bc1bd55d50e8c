"""gemmc's passes, one to a file, in a folder for each stage. `pipeline.py` puts them in order."""
