"""`FOLDER RANKS [tied]`: starts a node's ranks, and ends with the first of them.

Each takes orders at the socket FOLDER/NUMBER. One that is `tied` also ends with its standard input.
"""

import os
import select
import signal
import socket
import sys
import traceback
from pathlib import Path

from ranksnap.model.trial import RankOrder
from ranksnap.node.linux import wire
from ranksnap.node.trial.rank import Rank

_FORGOTTEN_SECONDS = 4 * 3600
"""After so long with no order, nobody is left to end the job."""


def _serve(path: Path, tied: bool) -> None:
    rank, listener = Rank(), socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    watched = [listener.fileno(), *([sys.stdin.fileno()] if tied else [])]
    while select.select(watched, [], [], _FORGOTTEN_SECONDS)[0] == [listener.fileno()]:
        with listener.accept()[0] as agent:
            if frame := wire.receive(agent):
                answer = rank.obey(RankOrder.model_validate_json(frame.data))
                wire.offer_json(agent, answer.model_dump(mode="json"))


def _start(folder: Path, number: int, tied: bool) -> int:
    if pid := os.fork():
        return pid
    try:
        os.environ["RANK"] = str(number)
        _serve(folder / str(number), tied)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _main(folder: str, ranks: str, tied: str = "") -> None:
    Path(folder).mkdir(mode=0o700, exist_ok=True)
    numbers = {_start(Path(folder), number, bool(tied)): number for number in range(int(ranks))}
    pid, status = os.wait()
    for other in numbers.keys() - {pid}:
        os.kill(other, signal.SIGKILL)
        os.waitpid(other, 0)
    code = os.waitstatus_to_exitcode(status)
    sys.exit(f"rank {numbers[pid]} ended {f'by signal {-code}' if code < 0 else f'with status {code}'}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
