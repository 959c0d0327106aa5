"""What ranksnap's libraries cost a GPU job between checkpoints. Needs a GPU, PyTorch and nvcc.

Processes with and without them take turns on one processor, so that both meet the same noise. There are
many of each, since two processes differ by a few percent through their addresses alone.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median, variance

from ranksnap import paths
from ranksnap.model.process import Process
from ranksnap.node.gpu import Gate
from ranksnap.node.linux.processes import threads
from tests.gpu.ranks import JOBS

TURNS = 11


def compare(command, repeats, control):
    libraries = ":".join(map(str, sorted(paths.tools().glob("preload/*.so"))))
    gated = {"LD_PRELOAD": libraries, "RANKSNAP_CONTROL": str(control)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def turn(child):
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    with ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **pipes))
            for variables in [{}, gated] * 3 * repeats
        ]
        stack.callback(lambda: [child.stdin.close() for child in children])  # so that all end at once
        for child in children:  # all warm up at once
            print(file=child.stdin, flush=True)
        for child in children:
            float(child.stdout.readline())
            for thread in threads(child.pid):  # PyTorch's backward pass has one of its own
                os.sched_setaffinity(thread, [max(os.sched_getaffinity(0))])
        rank = Process(node="", pid=children[1].pid, job_pid=children[1].pid, name="bench")
        before = Gate(control).survey([rank])[rank].calls
        turns = [[turn(child) for child in children] for _ in range(TURNS)]
        calls = Gate(control).survey([rank])[rank].calls - before
    each = [median(times) for times in zip(*turns, strict=True)]
    without, with_gate = median(each[0::2]), median(each[1::2])
    # A median's standard error is about a quarter larger than a mean's.
    error = 1.25 * ((variance(each[0::2]) + variance(each[1::2])) / (len(each) / 2)) ** 0.5
    return {
        "microseconds without": round(without * 1e6, 3),
        "microseconds with": round(with_gate * 1e6, 3),
        "percent more": round((with_gate / without - 1) * 100, 1),
        "standard error, in percent": round(error / without * 100, 1),
        "percent between processes without": round((max(each[0::2]) / min(each[0::2]) - 1) * 100, 1),
        "gated calls in a turn": calls // TURNS,
    }


def measure(repeats):
    figures = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(
            ["nvcc", "-O2", "-arch=native", "-o", folder / "loop", JOBS / "gpu_launches.cu"], check=True
        )
        Gate(folder).own_memory()
        commands = {
            "training step": [sys.executable, JOBS / "torch_steps.py"],
            "PyTorch": [sys.executable, JOBS / "torch_launches.py"],
            "CUDA C++": [folder / "loop"],
        }
        for loop, command in commands.items():
            figures[loop] = compare(command, repeats, folder)
            print(loop, figures[loop], file=sys.stderr, flush=True)
    return figures
