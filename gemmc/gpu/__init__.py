"""Layers for GPUs. Nothing here is imported until a GPU is named as a target."""
