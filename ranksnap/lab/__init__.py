"""A whole installation on one machine: private services, and nodes to run jobs on."""
