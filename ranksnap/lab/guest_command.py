"""The caller's end of `guest_shell`."""

import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ranksnap.lab import guest_shell as shell

Connect = Callable[[], socket.socket]
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def _start(connection: socket.socket, argv: Sequence[str], env: Mapping[str, str]) -> int:
    shell.send(connection, shell.START, json.dumps({"argv": list(argv), "env": dict(env)}).encode())
    return int(shell.receive(connection)[1])


def _finish(connection: socket.socket, write: Callable[[int, bytes], object]) -> int:
    while True:
        kind, body = shell.receive(connection)
        if kind == shell.EXIT:
            return int(body)
        write(kind, body)


def capture(connect: Connect, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str]:
    """The command's exit code, and both of its outputs together."""
    output = bytearray()
    with connect() as connection:
        _start(connection, argv, env)
        shell.send(connection, shell.STDIN, b"")
        code = _finish(connection, lambda _, body: output.extend(body))
    return code, output.decode(errors="replace")


def attach(connect: Connect, argv: Sequence[str], env: Mapping[str, str]) -> int:
    """Gives the command this process's streams and signals, and returns its exit code."""
    with connect() as connection:
        pid = _start(connection, argv, env)

        def pass_on(number: int, _: object) -> None:
            # On a connection of its own, where it cannot queue behind unread input.
            capture(connect, ["kill", f"-{number}", str(pid)], {})

        for number in _PASSED_ON:
            signal.signal(number, pass_on)
        # In a terminal's background, reading then fails; otherwise it would stop this process.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=_send_stdin, args=(connection,), daemon=True).start()
        return _finish(connection, _write)


def _send_stdin(connection: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(shell.STDIN, shell.CHUNK):
            shell.send(connection, shell.STDIN, data)
    with suppress(OSError):
        shell.send(connection, shell.STDIN, b"")


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
