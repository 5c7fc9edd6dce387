"""The parts of the thesis's experiments, and its token classifier."""
