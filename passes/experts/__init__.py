"""Products in which each row chooses its weights from a stack, as in a mixture of experts."""
