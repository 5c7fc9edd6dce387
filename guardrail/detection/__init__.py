"""Detectors, which turn a text, or the states behind it, into findings."""
