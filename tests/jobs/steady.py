"""steady.py FOLDER NAME: counts slowly, and shows whether it was ever started again.

It adds a line to FOLDER/starts.NAME when it starts, and one to FOLDER/steps.NAME for each step. Once
FOLDER/end exists, it prints its name, its steps and the sum of their numbers, and exits with that file's
number. On SIGUSR2, it prints a line of its input and its cgroup.
"""

import signal
import sys
import time
from pathlib import Path

folder, name = Path(sys.argv[1]), sys.argv[2]


def describe(*_):
    group = Path("/proc/self/cgroup").read_text().splitlines()[-1]
    print(name, sys.stdin.readline().strip(), group, flush=True)


def note(kind, text):
    with open(folder / f"{kind}.{name}", "a") as file:
        print(text, file=file)


signal.signal(signal.SIGUSR2, describe)
note("starts", "start")
step = total = 0
while not (folder / "end").exists():
    step += 1
    total += step
    note("steps", step)
    time.sleep(0.1)
print(f"{name} took {step} steps, which sum to {total}", flush=True)
sys.exit(int((folder / "end").read_text()))
