import asyncpg
import pytest

from ranksnap.ledger import Ledger


@pytest.fixture
async def ledger(database_url):
    ledger = Ledger(database_url)
    await ledger.migrate()
    yield ledger
    await ledger.close()


@pytest.fixture
async def sql(ledger, database_url):
    """A connection of the database's owner."""
    connection = await asyncpg.connect(database_url)
    yield connection
    await connection.close()
