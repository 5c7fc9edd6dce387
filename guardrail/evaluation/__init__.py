"""Measures a guard through its public surface."""
