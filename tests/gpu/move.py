"""Saves a small CUDA job on one machine, and restores it on another. Run it as root, from the checkout.

    python -m tests.gpu.move save /var/tmp/move       # on the first machine
    rsync -a /var/tmp/move second:/var/tmp
    python -m tests.gpu.move restore /var/tmp/move    # on the second

The folder holds the store and the ledger. Both machines need the same driver, model of GPU and Python.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ranksnap import paths
from tests.gpu.machine import Job, Machine
from tests.gpu.ranks import JOBS

_JOB = "mover"
_CARRIED = ("store", "postgres", "endpoints.json", "logs")


@contextmanager
def _up(machine: Machine) -> Iterator[dict]:
    """Gives the machine's driver and GPUs."""
    found = machine.driver.inventory()
    try:
        machine.cluster.ranksnap("up")
        yield {"driver": found.driver, "gpus": [gpu.uuid for gpu in found.gpus]}
    finally:
        machine.cluster.ranksnap("down")


def save(folder: Path, tools: Path, fake_gpus: tuple[str, ...] = ()) -> dict:
    folder.mkdir()
    with _up(machine := _machine(folder, tools, "first", fake_gpus)) as first:
        job = Job(machine, 1, _JOB)
        job.start_each([JOBS / "gpu_rank.py", job.folder, "--megabytes", 3])
        job.stop()
        first["step"] = job.step(0)
    (folder / "first.json").write_text(json.dumps(first))
    # Nothing of the first node may help the second.
    for path in {*folder.iterdir(), *machine.cluster.home.iterdir()} - {machine.cluster.home, job.folder}:
        if path.name not in (*_CARRIED, "first.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return first


def restore(folder: Path, tools: Path, fake_gpus: tuple[str, ...] = ()) -> dict:
    """The job checks its count in GPU memory at each step, and all the rest of that memory at its end."""
    first = json.loads((folder / "first.json").read_text())
    with _up(machine := _machine(folder, tools, "second", fake_gpus)) as second:
        print("From", first, "to", second, flush=True)
        job = Job(machine, 1, _JOB)
        job.ranksnap("restore", "--map", "first=second")
        job.make_progress()
        assert machine.states() == ["running"]
        job.save()  # which must find the job's memory on the new GPU
        job.finish()
        second["step"] = job.step(0)
    assert set(first["gpus"]).isdisjoint(second["gpus"]), "the job was restored, but onto the same GPU"
    return second


def _machine(folder: Path, tools: Path, node: str, fake_gpus: tuple[str, ...]) -> Machine:
    machine = Machine(folder, tools, real=not fake_gpus, node=node, lease_seconds=30)
    if machine.fake:
        machine.fake.install(gpus=fake_gpus)
    return machine


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("half", choices=("save", "restore"))
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    half = save if options.half == "save" else restore
    print("Done:", half(options.folder.resolve(), paths.tools()))
