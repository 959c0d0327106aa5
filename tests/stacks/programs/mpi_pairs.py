"""Ranks 0 and 1 are on one node, and 2 and 3 on the other. In each turn two talk that have not before."""

from mpi4py import MPI
from turns import TURNS, done, wait_for

PAIRS = [(0, 2), (1, 3), (3, 0)]

world, total = MPI.COMM_WORLD, 0
for turn in TURNS:
    wait_for(f"go.{turn}")
    asker, answerer = PAIRS[turn]
    if world.rank == asker:
        world.send([turn + 1] * 100_000, answerer)
        total += world.recv(source=answerer)
        done(turn)
    elif world.rank == answerer:
        world.send(sum(world.recv(source=asker)), asker)
wait_for("end")
print(f"rank {world.rank} ends with {world.allreduce(total)}", flush=True)
