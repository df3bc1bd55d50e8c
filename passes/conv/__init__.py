"""Turns convolutions into contractions and elementwise ops."""
