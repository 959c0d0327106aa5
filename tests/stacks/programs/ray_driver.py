"""In each turn a new actor on the other node adds up an object that was put into the store at the start."""

import sys

import ray
from turns import TURNS, done, wait_for


@ray.remote(num_cpus=0, resources={"second": 1})
class Adder:
    def add(self, block, total):
        return total + sum(block)


ray.init(address=f"{sys.argv[1]}:6379", _node_ip_address=sys.argv[1])
blocks = [ray.put(bytes([turn + 1]) * 1_000_000) for turn in TURNS]
actors, total = [], 0
for turn in TURNS:
    wait_for(f"go.{turn}")
    actors.append(Adder.remote())
    total = actors[-1].add.remote(blocks[turn], total)
    ray.get(total)
    done(turn)
wait_for("end")
print(f"ends with {ray.get(actors[0].add.remote(blocks[0], total))}")
