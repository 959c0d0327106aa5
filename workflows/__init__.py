"""The order of steps and their compensation. Deterministic, with no I/O."""
