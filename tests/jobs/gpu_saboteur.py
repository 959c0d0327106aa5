"""Runs a job whose rank 1 cannot be dumped, in a way that preflight is too early to see.

python3 gpu_saboteur.py SOCKET_NAME JOB.py ARGUMENTS...
"""

import os
import runpy
import socket
import sys

from ranksnap import hooks

_, name, *sys.argv = sys.argv
connections = []

if os.environ["RANK"] == "1":

    @hooks.on_checkpoint
    def connect_to_the_outside():
        connections.append(socket.socket(socket.AF_UNIX))
        connections[-1].connect(f"\0{name}")

    hooks.on_restore(lambda: connections.pop().close())

runpy.run_path(sys.argv[0], run_name="__main__")
