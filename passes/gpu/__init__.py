"""The passes for GPUs. They take over from the shared ones once a graph is matrices; `pipeline.py` has their order."""
