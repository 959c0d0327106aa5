"""What runs on a node: the keeper and everything it drives. Knows nothing of Temporal."""
