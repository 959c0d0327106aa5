import os

import pytest

from ranksnap.cli.agent import agent
from ranksnap.model.errors import Refused


@pytest.mark.root
def test_an_agent_does_not_start_under_a_python_that_could_keep_no_job(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open")
    with pytest.raises(Refused, match="system's Python"):
        agent()
