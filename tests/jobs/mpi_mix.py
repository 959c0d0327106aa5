"""mpi_mix.py FOLDER: mixes collectives, wildcard receives and one-sided operations, and checks every result.

Rank 0 logs each step to FOLDER/steps. All ranks end, and rank 0 prints `done`, once FOLDER/stop exists.
"""

import sys
import time
from array import array
from pathlib import Path

from mpi4py import MPI

folder, world = Path(sys.argv[1]), MPI.COMM_WORLD
rank, size = world.rank, world.size
LARGE = 4096  # in 8-byte words: past UCX's eager limit
across = (rank + size // 2) % size
window = MPI.Win.Allocate(16, 8, comm=world)
window.Lock(rank)
window.Put(array("q", [0, 0]), rank)
window.Unlock(rank)
world.Barrier()


def finish(requests):
    """Sleeps between looks, since several ranks may share one processor."""
    while not MPI.Request.Testall(requests):
        time.sleep(0.002)


def collectives(step):
    total, everyone = array("q", [0]), array("q", [0] * size)
    mine = array("q", [step + rank])
    finish([world.Iallreduce(mine, total), world.Iallgather(mine, everyone)])
    assert list(everyone) == [step + other for other in range(size)], everyone
    assert total[0] == sum(everyone), total


def wildcard_receives(step):
    others = [other for other in range(size) if other != rank]
    boxes = [array("q", [0] * LARGE) for _ in others]
    mine = array("q", [step * size + rank] * LARGE)
    receives = [world.Irecv(box, MPI.ANY_SOURCE, MPI.ANY_TAG) for box in boxes]
    finish(receives + [world.Isend(mine, other, rank) for other in others])
    assert sorted(boxes) == [array("q", [step * size + other] * LARGE) for other in others]


def one_sided(step):
    before, back = array("q", [-1]), array("q", [-1])
    window.Lock(across, MPI.LOCK_SHARED)
    window.Fetch_and_op(array("q", [1]), before, across, 0)
    window.Put(array("q", [step * size + rank]), across, 1)
    window.Flush(across)
    window.Get(back, across, 1)
    window.Unlock(across)
    assert (before[0], back[0]) == (step, step * size + rank), (step, before, back)


step, stop = 0, array("q", [0])
while not stop[0]:
    collectives(step)
    wildcard_receives(step)
    one_sided(step)
    step += 1
    if rank == 0:
        with open(folder / "steps", "a") as log:
            print(step, file=log)
        stop[0] = (folder / "stop").exists()
    finish([world.Ibcast(stop)])
window.Free()
if rank == 0:
    print(f"done after {step} steps on {size} ranks", flush=True)
