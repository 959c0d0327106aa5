import os
import shutil
import subprocess
from pathlib import Path

import pytest

DEV = Path(__file__).parents[2] / "dev"
NOBODY = 65534


@pytest.mark.parametrize("action", ["setup", "demo", "test"])
def test_without_root_it_says_at_once_what_needs_it(action):
    user = NOBODY if os.geteuid() == 0 else None
    # As text, since that user may not be able to reach the checkout.
    argv = [shutil.which("sh"), "-c", DEV.read_text(), "/dev/null", action]
    done = subprocess.run(argv, user=user, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("dev: root is needed to install Debian packages")


def test_an_unknown_action_gets_the_usage():
    done = subprocess.run([DEV, "frobnicate"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("usage:")) == (2, True)
