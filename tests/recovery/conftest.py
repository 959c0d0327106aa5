from tests.ledger.conftest import ledger, sql

__all__ = ["ledger", "sql"]
