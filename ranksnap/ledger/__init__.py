"""The event log in PostgreSQL, and the tables that are derived from it."""

from ranksnap.ledger.ledger import Ledger

__all__ = ["Ledger"]
