"""Ranks that each fill MIB of their own memory with the same random weights.

    python3 weights.py FOLDER MIB RANKS SEED

Each rank answers a file in FOLDER with the same name and a suffix of its own: `start` once it is ready,
`change-N` once it has rewritten 1% of its pages in N runs, and `stop` if its memory is still right.
"""

import mmap
import os
import random
import secrets
import sys
import time
import zlib
from pathlib import Path

folder, mib, ranks, seed = Path(sys.argv[1]), *map(int, sys.argv[2:])
children = []
while len(children) < ranks - 1:
    if not (child := os.fork()):
        children = []
        break
    children.append(child)

name, chance, done = secrets.token_hex(4), random.Random(seed), set()
ballast = os.urandom(random.randrange(1, 200) * mmap.PAGESIZE)  # so that no two images line up
weights = mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE)
for _ in range(mib):
    weights.write(chance.randbytes(1 << 20))
expected, pages = zlib.crc32(weights), len(weights) // mmap.PAGESIZE

while "stop" not in done:
    for order in {file.name for file in folder.iterdir() if not file.suffix} - done:
        assert zlib.crc32(weights) == expected, "its memory has changed"
        for _ in range(runs := int(order.partition("change-")[2] or 0)):
            run = pages // 100 // runs
            weights.seek(chance.randrange(pages - run) * mmap.PAGESIZE)
            weights.write(os.urandom(run * mmap.PAGESIZE))
        expected = zlib.crc32(weights)
        done.add(order)
        (folder / f"{order}.{name}").touch()
    time.sleep(0.05)
for child in children:
    os.waitpid(child, 0)
