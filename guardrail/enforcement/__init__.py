"""From scores to hold, release, rewind or block. Needs no model and serves every engine."""
