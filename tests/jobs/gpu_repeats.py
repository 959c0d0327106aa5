"""Repeats one deterministic computation without a rest, so that a checkpoint can fall anywhere."""

import hashlib
import os
import sys
from pathlib import Path

FOLDER, RANK = Path(sys.argv[1]), int(os.environ.get("RANK", 0))


def count(step):
    (draft := FOLDER / f"draft.{RANK}").write_text(str(step))
    draft.rename(FOLDER / f"step.{RANK}")


def repeat(run):
    """`run` yields a result for each step. At FOLDER/stop, FOLDER/losses.RANK gets every outcome seen."""
    outcomes, step = set(), 0
    while not (outcomes and (FOLDER / "stop").exists()):
        results = []
        for result in run():
            results.append(result)
            count(step := step + 1)
        digest = hashlib.sha256(repr(results).encode()).hexdigest()
        outcomes.add(f"{len(results)} steps from {results[0]} to {results[-1]}, {digest}")
    (FOLDER / f"losses.{RANK}").write_text("\n".join(sorted(outcomes)))
