"""The ledger's schema, as Alembic revisions. The server applies them when it starts."""
