"""A job begins turn N when the file go.N appears, and makes done.N once the turn's result is right.

It keeps its connections open, for the test to see, until the file `end` appears.
"""

import time
from pathlib import Path

TURNS = range(3)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.05)


def done(turn):
    Path(f"done.{turn}").touch()
