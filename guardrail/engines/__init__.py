"""Engines run a model, report a token and its scores per step, and take tokens back."""
