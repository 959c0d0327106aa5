"""One process whose kernels on each of two GPUs write to the other's memory, by peer access.

python3 gpu_peers.py FOLDER
"""

import hashlib

import cuda_calls as cu
from gpu_repeats import repeat

contexts = [cu.use(device) for device in (0, 1)]


def allocate(device):
    cu.call("cuCtxSetCurrent", contexts[device])
    return cu.make("cuMemAlloc_v2", 32)


# One allocation is older than the access to it, and the other is made anew in every run.
older = allocate(0)
for own, peer in (contexts, reversed(contexts)):
    cu.call("cuCtxSetCurrent", own)
    cu.call("cuCtxEnablePeerAccess", peer, 0)


def chain():
    memory = older, allocate(1)
    cu.write(older, bytes(32))
    for step in range(50):
        here, there = memory[step % 2], memory[1 - step % 2]
        cu.call("cuCtxSetCurrent", contexts[step % 2])
        cu.write(here, value := hashlib.sha256(cu.read(here, 32)).digest())
        cu.launch(b"copy_bytes", there, here, 32)
        yield value[:4].hex()
    cu.call("cuMemFree_v2", memory[1])


repeat(chain)
