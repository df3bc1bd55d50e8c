"""The parts of a thread's program: its operands, shared memory, matrix instruction and epilogue."""
