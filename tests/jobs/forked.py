"""Fills MIB of memory and forks workers, which then diverge in part. Each answers for every byte.

    python3 forked.py FOLDER MIB WORKERS

FOLDER/ready appears when all are waiting. Once FOLDER/go is there they check, and the job exits with 0.
"""

import ctypes
import hashlib
import mmap
import os
import random
import sys
import time
from pathlib import Path

folder, size, workers = Path(sys.argv[1]), int(sys.argv[2]) << 20, int(sys.argv[3])
PAGE = mmap.PAGESIZE
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p


def filled(memory):
    """No two pages are alike."""
    noise = os.urandom(PAGE)
    for at in range(0, len(memory), PAGE):
        memory[at : at + PAGE] = at.to_bytes(8) + noise[8:]
    return memory


def private(length):
    return mmap.mmap(-1, length, mmap.MAP_PRIVATE)


def protect(rights):
    assert not libc.mprotect(ctypes.byref(ctypes.c_char.from_buffer(hidden)), len(hidden), rights)


def scribble(memory, share):
    """On that share of the pages, one by one and in stretches."""
    count = len(memory) // PAGE
    scattered = random.sample(range(count), int(count * share / 2))
    first = random.randrange(count // 2)
    for page in (*scattered, *range(first, first + len(scattered))):
        memory[page * PAGE + 100 : page * PAGE + 108] = os.urandom(8)


def digest():
    protect(mmap.PROT_READ)
    found = [hashlib.sha1(memory).digest() for memory in (*own, *shared)]
    protect(0)
    return found


huge = private(6 << 20)
huge.madvise(mmap.MADV_HUGEPAGE)
with open(sys.executable, "rb") as program:
    of_file = mmap.mmap(program.fileno(), 0, mmap.MAP_PRIVATE)
bulk, hidden, sparse = filled(private(size)), filled(private(64 * PAGE)), private(2000 * PAGE)
own = [bulk, hidden, filled(huge), sparse, of_file]
os.ftruncate(unnamed := os.memfd_create("forked"), 16 * PAGE)
segment = (ctypes.c_char * (16 * PAGE)).from_address(libc.shmat(libc.shmget(0, 16 * PAGE, 0o600), None, 0))
shared = [filled(memory) for memory in (mmap.mmap(-1, 16 * PAGE), mmap.mmap(unnamed, 0), segment)]

if not (zombie := os.fork()):
    os._exit(0)
os.waitid(os.P_PID, zombie, os.WEXITED | os.WNOWAIT)
number, children = 0, []
for worker in range(1, workers + 1):
    if not (child := os.fork()):
        # The last worker's child is no worker's sibling.
        number, children = worker, [child] if worker == workers and (child := os.fork()) else []
        number += worker == workers and not children
        break
    children.append(child)
    if worker == 2:  # so that the workers share pages in two groups, at the same addresses
        scribble(bulk, 0.02)
for memory in own:
    scribble(memory, 0.02 if memory is bulk else 0.1)
if number == 1:
    bulk.madvise(mmap.MADV_DONTNEED, size // 2, 100 * PAGE)

expected = digest()
(folder / f"ready.{number}").touch()
while not (folder / "go").exists():
    if not number and len(list(folder.glob("ready.*"))) == workers + 1 + bool(workers):
        (folder / "ready").touch()
    time.sleep(0.05)
assert digest() == expected, f"the memory of process {number} has changed"
assert not any(os.waitpid(child, 0)[1] for child in children)
