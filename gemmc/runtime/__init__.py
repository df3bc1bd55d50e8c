"""What runs a compiled layer: the thread pool, the native entry point and the checks on arguments."""
