"""The controller of `Checkpoint` and `Restore` resources, and the admission webhook for pods."""
