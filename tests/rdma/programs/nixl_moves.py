"""nixl_moves.py PORT [HOST]: NIXL writes and reads its peer's memory, in rounds as in rounds.h."""

import itertools
import os
import sys
import time
from multiprocessing.connection import Client, Listener

import numpy
from nixl_cu12 import nixl_agent

OWN, WRITTEN, READ = range(3)
WORDS = 4096
is_client = len(sys.argv) > 2
name = f"nixl {'client' if is_client else 'server'}"
channel = Client((sys.argv[2], int(sys.argv[1]))) if is_client else Listener(("", int(sys.argv[1]))).accept()


def swap(value):
    channel.send(value)
    return channel.recv()


def words(client, turn):
    return numpy.random.default_rng([client, turn]).integers(1 << 62, size=WORDS)


class Session:
    def __init__(self, number):
        self.agent, self.rows = nixl_agent(f"{name} {number}"), numpy.zeros((3, WORDS), numpy.int64)
        self.agent.register_memory([(self.rows.ctypes.data, self.rows.nbytes, 0, "")], "DRAM")
        about_peer, self.peers_rows = swap((self.agent.get_agent_metadata(), self.rows.ctypes.data))
        self.peer = self.agent.add_remote_agent(about_peer)

    def row(self, first, index):
        return self.agent.get_xfer_descs([(first + index * 8 * WORDS, 8 * WORDS, 0)], "DRAM")

    def move(self, how, here, there):
        ends = self.row(self.rows.ctypes.data, here), self.row(self.peers_rows, there)
        self.agent.transfer(transfer := self.agent.initialize_xfer(how, *ends, self.peer))
        while (state := self.agent.check_xfer_state(transfer)) == "PROC":
            time.sleep(0.02)
        assert state == "DONE", state
        transfer.release()

    def do_round(self, turn):
        self.rows[OWN] = words(is_client, turn)
        swap(None)
        self.move("WRITE", OWN, WRITTEN)
        self.move("READ", READ, OWN)
        swap(None)
        assert (self.rows[[WRITTEN, READ]] == words(not is_client, turn)).all(), turn


def wished(suffix):
    here = os.path.exists(os.environ["FINISH"] + suffix)
    return swap(here) or here


sessions = [Session(0)]
for turn in itertools.count(1):
    for session in sessions:
        session.do_round(turn)
    print(name, "at", turn, flush=True)
    if wished(""):
        break
    if wished(".again") and not sessions[1:]:
        sessions.append(Session(1))
        sessions[1].do_round(turn)
        print(name, "has connected anew", flush=True)
    time.sleep(1)
print(name, "checked", turn, flush=True)
os._exit(0)
