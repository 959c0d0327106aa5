"""What lets the store stand in for a lost ledger. See docs/recovery.md."""
