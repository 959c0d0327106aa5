import pytest
from temporalio.client import Client

from ranksnap.recovery import log_copy
from tests.ledger.conftest import ledger, sql
from tests.recovery.site import Site

__all__ = ["ledger", "sql"]


@pytest.fixture
async def site(ledger, sql, temporal_address, tmp_path, monkeypatch):
    monkeypatch.setattr(log_copy, "BLOCK", 4)
    monkeypatch.setattr("ranksnap.recovery.guard._JOIN_SECONDS", 600)
    return Site(ledger, sql, await Client.connect(temporal_address), tmp_path)
