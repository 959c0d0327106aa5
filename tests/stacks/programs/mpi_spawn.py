"""In each turn the ranks start a process on the first node, and it adds up what the second node sends."""

import sys

from mpi4py import MPI
from turns import TURNS, done, wait_for

world, parents = MPI.COMM_WORLD, MPI.Comm.Get_parent()
if parents:
    parents.send(sum(parents.recv(source=1)), 1)
    wait_for("end")
    parents.Disconnect()
    sys.exit()

children, total = [], 0
for turn in TURNS:
    wait_for(f"go.{turn}")
    children.append(world.Spawn(sys.executable, [__file__], info=MPI.Info.Create({"host": "n1"})))
    if world.rank == 1:
        children[-1].send([turn + 1] * 100_000, 0)
        total += children[-1].recv(source=0)
        done(turn)
wait_for("end")
for child in children:
    child.Disconnect()
print(f"rank {world.rank} ends with {world.allreduce(total)}", flush=True)
