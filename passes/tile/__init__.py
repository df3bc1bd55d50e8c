"""Blocks each kernel for threads, caches and registers."""
