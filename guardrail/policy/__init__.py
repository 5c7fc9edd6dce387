"""The policy schema and its files. Imports no torch."""
