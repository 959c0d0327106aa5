"""The job of `doctor --trial`. It needs no compiler and no framework, and knows nothing of checkpoints."""
