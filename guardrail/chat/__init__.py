"""What callers pass in and get back. Nothing here imports torch."""
