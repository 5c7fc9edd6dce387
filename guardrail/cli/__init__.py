"""The `latentguard` command."""
