"""Images to store, and ways to compare them."""

import random
from datetime import UTC, datetime

from blake3 import blake3

from ranksnap.model.bandwidth import Reading
from ranksnap.model.gpu import GpuUse
from ranksnap.model.host import Footprint, Host
from ranksnap.model.manifest import Manifest, NodeImage
from ranksnap.model.rdma import RdmaUse

PAGE = 4096
MIB = 1 << 20


def noise(size, seed=0):
    return blake3(str(seed).encode()).digest(size)


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    return {
        str(path.relative_to(folder)): None if path.is_dir() else blake3(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
    }


def changed(data, runs, seed=0):
    """1% of the pages rewritten, in runs that also grow or shrink, so that all behind them shifts."""
    chance, result, run = random.Random(seed), bytearray(data), len(data) // PAGE // 100 // runs
    for number in range(runs):
        start = chance.randrange(len(result) // PAGE - run) * PAGE
        replaced = run + chance.choice([-3, -1, 2])
        result[start : start + replaced * PAGE] = noise(run * PAGE, f"change {seed} {number}")
    return result


def manifest_of(checkpoint, *trees):
    host = Host(
        node="n1",
        kernel="6.12",
        machine="x86_64",
        cpu="any",
        cpu_features=("sse2",),
        criu="4.2.1",
        address="127.0.0.1",
        addresses=(),
        gpu=GpuUse(),
        rdma=(),
    )
    footprint = Footprint(host=host, user="root", gpu=GpuUse(), rdma=RdmaUse(), memory_bytes=1)
    return Manifest(
        id=checkpoint,
        job="job",
        created=datetime(2026, 1, 1, tzinfo=UTC),
        images=tuple(NodeImage(node=f"n{n}", tree=t, footprint=footprint) for n, t in enumerate(trees, 1)),
        bandwidth=Reading(),
    )
