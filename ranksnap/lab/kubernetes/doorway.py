"""Carries connections from ports on this machine's loopback into the lab: the relay, the other way round.

python -m ranksnap.lab.kubernetes.doorway HUB_PID PORT=ADDRESS:PORT...
"""

import signal
import socket
import sys
from functools import partial

from ranksnap.lab import relay


def main(hub: str, *ways: str) -> None:
    for way in ways:
        port, _, target = way.partition("=")
        address, _, inner = target.partition(":")
        listener = socket.create_server(("127.0.0.1", int(port)), backlog=socket.SOMAXCONN)
        relay.serve(listener, partial(relay.tcp_socket_beside, int(hub)), (address, int(inner)))
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
