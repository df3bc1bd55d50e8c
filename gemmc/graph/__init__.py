"""The graph that users build, and its stored form."""
