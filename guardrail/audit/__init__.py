"""Audit events and their logs. Imports no torch."""
