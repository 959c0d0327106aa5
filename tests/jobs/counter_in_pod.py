"""Counts into /shared/count, after a number drawn at its start. The file /shared/hold holds its hook."""

import itertools
import secrets
import sys
import time
from pathlib import Path

sys.path.append("/ranksnap/lib/packages")
from ranksnap import hooks

SHARED = Path("/shared")


@hooks.on_checkpoint
def hold():
    while (SHARED / "hold").exists():
        (SHARED / "held").touch()
        time.sleep(0.1)


start = secrets.token_hex(8)
for count in itertools.count():
    hooks.safepoint()
    (SHARED / "draft").write_text(f"{start} {count}")
    (SHARED / "draft").rename(SHARED / "count")
    time.sleep(0.1)
