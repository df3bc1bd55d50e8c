"""What outlives a process: the cache of code, and the versions of stored formats."""
