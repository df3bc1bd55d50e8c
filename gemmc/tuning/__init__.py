"""The autotuner. Only `extraction`, `timing` and `search` load MLIR, and only when there is tuning to do."""
