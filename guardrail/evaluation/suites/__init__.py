"""Bundled texts."""
