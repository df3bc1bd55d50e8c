"""Whole models: `optimize`, `report`, `from_pretrained`, and the folders that Transformers saves and loads."""
