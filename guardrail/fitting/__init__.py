"""From a policy and a model to directions, thresholds and steering vectors."""
