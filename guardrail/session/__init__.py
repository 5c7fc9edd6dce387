"""One request, from its admission to its audit event."""
