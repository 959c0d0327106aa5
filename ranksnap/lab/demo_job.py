"""The demo's TCP job: `demo_job.py FOLDER [PEER]`. Two ranks pass a count back and forth, and check it.

Standard library only. It ends when FOLDER/stop exists.
"""

import socket
import sys
import time
from pathlib import Path

_PORT = 7400
_BLOCK = 4096


def _link(peer: str | None) -> socket.socket:
    if peer is None:
        with socket.create_server(("", _PORT)) as listener:
            return listener.accept()[0]
    while True:
        try:
            return socket.create_connection((peer, _PORT))
        except ConnectionRefusedError:
            time.sleep(0.1)


def main(folder: Path, peer: str | None) -> None:
    count = 0
    with _link(peer) as link, link.makefile("rb") as incoming:
        while not (peer and (folder / "stop").exists()):
            block = count.to_bytes(8) * (_BLOCK // 8)
            if peer:
                link.sendall(block)
            if not (received := incoming.read(_BLOCK)) and not peer:
                break
            if received != block:
                sys.exit(f"message {count} was lost or damaged")
            if not peer:
                link.sendall(block)
            count += 1
            if peer and count % 200 == 0:
                print(f"{count} messages, at {link.getsockname()[0]}", flush=True)
            time.sleep(0.002)
    print(f"done: all {count} messages arrived once, and in order")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
