"""Thin adapters from other libraries' interfaces to the guard."""
