"""All that is particular to Intel's matrix unit."""
