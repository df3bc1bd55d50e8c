"""gemmc's own ops, their verifiers, and the pass that decomposes them to linalg."""
