"""Requests about the GPU memory that a rank owns. `native/gpu_gate/parting.c` lists them, and answers."""

import os
import socket
import struct
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.node.ranks.control import Channel, printable

_MOST_ITEMS = 128
_MOST_BYTES = 1 << 16


class Item(NamedTuple):
    line: str
    fd: int | None = None


class Courier:
    def __init__(self, control: Path, answer_seconds: float) -> None:
        self._channel = Channel(control, "memory", answer_seconds)

    def members(self, processes: Sequence[Process]) -> list[Process]:
        """Those that own memory, or once did."""
        return self._channel.members(processes)

    def ask(
        self, process: Process, verb: str, items: Sequence[Item] = (Item(""),)
    ) -> Iterator[tuple[str, int]]:
        """Gives each line of the answer with its descriptor, which the caller must close."""
        left = iter(items)
        while batch := list(islice(left, _MOST_ITEMS)):
            try:
                with self._channel.connected(process, socket.SOCK_SEQPACKET) as connection:
                    yield from _exchange(connection, process, verb, batch)
            except TimeoutError:
                raise StepError(f"{process} did not answer '{verb}' about its GPU memory in time") from None
            except OSError as error:
                raise StepError(f"{process} cannot be asked about its GPU memory: {error.strerror}") from None

    def tell(self, process: Process, verb: str, items: Sequence[Item] = (Item(""),)) -> None:
        for _, fd in self.ask(process, verb, items):
            os.close(fd)


def _exchange(
    connection: socket.socket, process: Process, verb: str, batch: Sequence[Item]
) -> Iterator[tuple[str, int]]:
    # Any of the job's processes could have bound that name.
    pid, _, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if pid != process.pid:
        raise StepError(f"pid {pid} answers for the GPU memory of {process}")
    request = "\n".join([verb, *(item.line for item in batch)]).encode()
    socket.send_fds(connection, [request], [item.fd for item in batch if item.fd is not None])
    while True:
        data, fds, _, _ = socket.recv_fds(connection, _MOST_BYTES, _MOST_ITEMS)
        head, *lines = data.decode("ascii", "replace").splitlines() or [""]
        try:
            if head == "ok":
                return
            if head != "more" or len(lines) != len(fds):
                why = printable(head.removeprefix("failed ")) if head.startswith("failed ") else ""
                raise StepError(f"{process}: {why or f'it gave no valid answer to {verb!r}'}")
            for line in lines:
                yield line, fds.pop(0)
        finally:
            for fd in fds:
                os.close(fd)
