"""How a benchmark's job times its own pauses."""

import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])


class Gaps:
    """FOLDER/gaps gets the wall-clock start and end of each gap, and FOLDER/step.0 now and then the count."""

    def __init__(self):
        self.steps = 0
        self._last = self._counted = time.time()

    def step(self):
        """Returns whether to go on."""
        self.steps += 1
        if (now := time.time()) - self._last > 0.01:
            with open(FOLDER / "gaps", "a") as gaps:
                print(self._last, now, file=gaps)
        self._last = now
        if now - self._counted > 0.02:
            self._counted = now
            (draft := FOLDER / "draft.0").write_text(str(self.steps))
            draft.rename(FOLDER / "step.0")
        return not (FOLDER / "stop").exists()
