"""Runs a guard on stock vLLM."""
