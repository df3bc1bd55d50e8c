"""Attention: finding it in linalg, and its loop nest round two GEMMs."""
