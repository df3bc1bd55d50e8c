"""NumPy arrays: their dtypes, how users' tensors become them, and how two are compared."""
