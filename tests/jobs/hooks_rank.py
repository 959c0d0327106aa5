"""A rank with two hooks of each kind and a safepoint in its loop. FOLDER is used as by gpu_rank.py.

Each hook appends its name and the step to FOLDER/hooks.RANK. It then raises if FOLDER/raise.NAME.RANK
exists, and hangs for as long as FOLDER/hang.NAME.RANK does. Higher ranks are a little slower.
"""

import os
import sys
import time
from pathlib import Path

from ranksnap import hooks

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
step = 0


def make_hook(name):
    def hook():
        with open(folder / f"hooks.{rank}", "a") as log:
            print(name, step, file=log)
        if (folder / f"raise.{name}.{rank}").exists():
            raise OSError("no luck")
        while (folder / f"hang.{name}.{rank}").exists():
            time.sleep(0.01)

    hook.__qualname__ = name
    return hook


hooks.on_checkpoint(make_hook("flush"))
hooks.on_checkpoint(make_hook("close"))
hooks.on_restore(make_hook("open"))
hooks.on_restore(make_hook("greet"))

while not (folder / "stop").exists():
    step += 1
    hooks.safepoint()
    (draft := folder / f"draft.{rank}").write_text(str(step))
    draft.rename(folder / f"step.{rank}")
    time.sleep(0.01 + 0.001 * rank)
print(f"rank {rank} finished", flush=True)
