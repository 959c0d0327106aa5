import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ledger import facts as f

# A job's logs take 15 s to fail, since its node never answers. Those waits alone take some ten minutes.
EFFORT = ("--max-examples=25", "--phases=coverage,fuzzing", "--request-timeout=60")


@pytest.mark.full
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_schemathesis_finds_no_server_error(service, tmp_path):
    service.record(f.joined("n1", 1), *f.checkpointed(1), f.left("n1"))
    api, token = service.endpoints.api, service.endpoints.token
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api}/openapi.json", *EFFORT]
    options = [f"--header=Authorization: Bearer {token}", "--checks=not_a_server_error", "--seed=1"]
    done = subprocess.run([*command, *options], cwd=tmp_path, env={}, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"Tested: \d\d", done.stdout), done.stdout + done.stderr
