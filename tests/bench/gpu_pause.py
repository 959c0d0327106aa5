"""The pause and the restore of a GPU job, against NVIDIA's cuda-checkpoint and CRIU driven by a script.

Needs root, a GPU and PyTorch. Both sides are timed by the job itself, and keep their images in memory.
ranksnap's restore includes fetching the checkpoint from its store, and checking every byte.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ranksnap import paths
from ranksnap.node import syscalls
from ranksnap.node.gpu import huge_pages
from ranksnap.node.gpu.driver import Driver
from ranksnap.toolchain.install import ensure_tools
from tests.cluster import Cluster, wait_until
from tests.gpu.ranks import JOBS, Progress


class Resident(Progress):
    def __init__(self, folder: Path, gib: float):
        super().__init__(Path(tempfile.mkdtemp(dir=folder)))
        self.name = f"job-{self.folder.name.replace('_', 'x')}"
        self.command = [sys.executable, str(JOBS / "gpu_resident.py"), str(self.folder), str(gib)]

    def settle(self) -> None:
        """Waits for it to run, and forgets the gaps so far."""
        self.advance(0, lambda: False)
        (self.folder / "gaps").unlink(missing_ok=True)

    def longest_gap(self) -> tuple[float, float]:
        wait_until((self.folder / "gaps").exists)
        self.advance(0, lambda: False)
        gaps = [tuple(map(float, line.split())) for line in (self.folder / "gaps").read_text().splitlines()]
        (self.folder / "gaps").unlink()
        return max(gaps, key=lambda gap: gap[1] - gap[0])

    def pause(self) -> float:
        start, end = self.longest_gap()
        return end - start

    def finish(self) -> None:
        (self.folder / "stop").touch()
        wait_until((self.folder / "intact").exists, "the job to find its memory intact")


def stock(folder: Path, gib: float) -> dict[str, float]:
    job, tools = Resident(folder, gib), paths.tools()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    child = subprocess.Popen(job.command, start_new_session=True, **streams)
    job.settle()
    with tempfile.TemporaryDirectory(dir=folder) as images:
        criu = [tools / "bin/criu", "--no-default-config", "--manage-cgroups=ignore", "-D", images]

        def gpu(*actions):
            for action in actions:
                Driver(tools, 600).act(action, child.pid)

        gpu("lock", "checkpoint")
        subprocess.run([*criu, "dump", "-t", str(child.pid), "--leave-running"], check=True)
        gpu("restore", "unlock")
        pause = job.pause()
        child.kill()
        child.wait()

        started = time.time()
        subprocess.run([*criu, "restore", "-d"], check=True)
        gpu("restore", "unlock")
        restore = job.longest_gap()[1] - started
    job.finish()
    return {"pause": pause, "restore": restore}


def ranksnap(cluster: Cluster, folder: Path, gib: float) -> dict[str, float]:
    job = Resident(folder, gib)

    def operate(*arguments):
        result = cluster.ranksnap(*arguments, "--json").json
        steps = ", ".join(f"{step['step']} {step['seconds']:.2f}" for step in result["steps"])
        print(f"{arguments[0]}: {steps}", *result["warnings"], file=sys.stderr)
        return result

    cluster.ranksnap("run", "--job", job.name, "--detach", "--", *job.command)
    job.settle()
    saved = operate("checkpoint", job.name)
    figures = {"pause": job.pause(), "reported pause": saved["pause_seconds"]}
    cluster.ranksnap("kill", job.name)
    started = time.time()
    operate("restore", job.name)
    figures["restore"] = job.longest_gap()[1] - started
    job.finish()
    cluster.ranksnap("rm", saved["id"])
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, nargs="+", default=[1.6, 16, 32])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    ensure_tools(lambda line: print(line, file=sys.stderr))
    folder = Path(tempfile.mkdtemp())
    syscalls.mount("tmpfs", str(folder), 0, "size=90%,mode=755")
    cluster = Cluster(folder / "home")
    try:
        cluster.ranksnap("up")
        for gib in options.gib:
            runs = [(stock(folder, gib), ranksnap(cluster, folder, gib)) for _ in range(options.repeats)]
            theirs, ours = (
                {name: round(statistics.median(run[side][name] for run in runs), 2) for name in runs[0][side]}
                for side in (0, 1)
            )
            ratios = {name: round(theirs[name] / ours[name], 1) for name in theirs}
            print(
                json.dumps({"GiB": gib, "stock": theirs, "ranksnap": ours, "times shorter": ratios}),
                flush=True,
            )
    finally:
        cluster.ranksnap("down")
        huge_pages.unmount(folder)
        folder.rmdir()


if __name__ == "__main__":
    main()
