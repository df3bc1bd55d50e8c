"""The graph that users build, its stored form, and its NumPy reference."""
