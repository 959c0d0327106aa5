"""exchange.py FOLDER RANK [PEER]: two ranks stream numbered messages to each other over TCP, and check them.

Each rank also keeps one count in four places, which must always agree: its own memory, a child's, a SysV
segment and a POSIX one; and in GPU memory too, where GPU=1. It logs its steps to FOLDER/steps.RANK, and
prints `done` and exits with 0 once FOLDER/stop exists.
"""

import ctypes
import mmap
import os
import socket
import struct
import sys
import threading
import time
from pathlib import Path

SIZE, END = 2048, 2**63
folder, rank = Path(sys.argv[1]), int(sys.argv[2])


def message(number):
    return struct.pack("Q", number) * (SIZE // 8)


def link():
    if rank == 0:
        listener = socket.create_server(("", 0))
        (folder / "port.new").write_text(str(listener.getsockname()[1]))
        (folder / "port.new").rename(folder / "port")
        return listener, listener.accept()[0]
    while not (folder / "port").exists():
        time.sleep(0.02)
    return None, socket.create_connection((sys.argv[3], int((folder / "port").read_text())))


def shared_counts():
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_void_p
    segment = libc.shmget(0, 4096, 0o1600)
    sysv = ctypes.c_uint64.from_address(libc.shmat(segment, None, 0))
    libc.shmctl(segment, 0, None)
    with open(f"/dev/shm/exchange-{os.getpid()}", "w+b") as file:
        file.truncate(4096)
        return sysv, ctypes.c_uint64.from_buffer(mmap.mmap(file.fileno(), 4096))


def count_in_child(sysv, posix):
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        count = 0
        while theirs.recv(1):
            count += 1
            sysv.value += 1
            posix.value += 1
            theirs.send(struct.pack("Q", count))
        os._exit(0)
    theirs.close()
    return ours


def send(peer):
    number = 0
    while not (folder / "stop").exists():
        peer.sendall(message(number))
        number += 1
        time.sleep(0.01)
    peer.sendall(message(END))


sysv, posix = shared_counts()
child = count_in_child(sysv, posix)
gpu = None
if os.environ.get("GPU"):
    from gpu_memory import Device

    gpu = Device()
    gpu.write(message(0))
listener, peer = link()
sender = threading.Thread(target=send, args=(peer,), daemon=True)
sender.start()
step = 0
with open(folder / f"steps.{rank}", "w", buffering=1) as log, peer.makefile("rb") as incoming:
    while (received := incoming.read(SIZE)) != message(END):
        assert received == message(step), f"expected message {step}, got {received[:8].hex()}"
        if gpu:
            assert gpu.read(SIZE) == message(step)
            gpu.write(message(step + 1))
        step += 1
        child.send(b".")
        counts = (*struct.unpack("Q", child.recv(8)), sysv.value, posix.value)
        assert counts == (step,) * 3, f"at step {step}, the counts are {counts}"
        print(step, file=log)
sender.join()
print(f"rank {rank} done after {step} steps", flush=True)
