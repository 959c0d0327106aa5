"""One end of a short probe of the link between two nodes.

The client connects by TCP and sends the server's token. Then it times rounds, each from its request to
its last byte, so that no buffer on the way can make a link look faster than it is. Over TCP a round
asks the server for so many bytes. Over RDMA the two swap endpoints, and a round writes to the server.

With `--both-ways` the ends then change roles, and the server sends its rounds to the client. With
`--counter`, an end notes what else its link carried during each round that it timed.
"""

import hmac
import json
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ranksnap.node.probe.queue_pair import ENDPOINT, MAX_WRITE, Device, QueuePair

_WAITS_SECONDS = 30
_PATIENCE_SECONDS = 5.0
_ROUNDS = range(8, 40)
_MIN_ROUND = 32 << 10
_BLOCK = 1 << 20
_SIZE = struct.Struct("!I")
_SECONDS = struct.Struct("!d")
_YOUR_TURN = _SIZE.pack(0)
_Transfer = Callable[[int], None]
_Counter = Callable[[], int]


class _Rounds(NamedTuple):
    rates: list[float]
    others: list[float]


def _serve(listener: socket.socket, token: bytes, device: Device | None, counter: _Counter) -> None:
    # An alarm ends this process even if its agent has died meanwhile.
    signal.alarm(_WAITS_SECONDS)
    client = _admit(listener, token)
    signal.alarm(_WAITS_SECONDS)
    client.settimeout(None)
    transfer: _Transfer = partial(_fetch, client, bytearray(_BLOCK))
    if device:
        pair = QueuePair(*device)
        pair.connect(_receive(client, ENDPOINT.size))
        client.sendall(pair.endpoint)
        transfer = partial(pair.write, seconds=_PATIENCE_SECONDS)
    try:
        _answer(client)
    except ConnectionError:
        return  # The client wanted only one direction.
    [seconds] = _SECONDS.unpack(_receive(client, _SECONDS.size))
    signal.alarm(_WAITS_SECONDS)
    report = json.dumps(_time_rounds(transfer, seconds, counter, ways=2)).encode()
    client.sendall(_YOUR_TURN + _SIZE.pack(len(report)) + report)


def _answer(peer: socket.socket) -> None:
    """Sends what the peer asks for, until it has timed all its rounds."""
    block = memoryview(bytes(_BLOCK))
    while size := _SIZE.unpack(_receive(peer, _SIZE.size))[0]:
        for left in range(min(size, MAX_WRITE), 0, -_BLOCK):
            peer.sendall(block[:left])


def _admit(listener: socket.socket, token: bytes) -> socket.socket:
    """A caller without the token gets nothing, and does not use the server up."""
    while True:
        client, _ = listener.accept()
        with suppress(OSError):
            _prepare(client)
            if hmac.compare_digest(_receive(client, len(token)), token):
                listener.shutdown(socket.SHUT_RDWR)  # the agent holds it too
                return client
        client.close()


def _transfers(server: socket.socket, token: bytes, transport: str, device: Device | None) -> _Transfer:
    _prepare(server)
    server.sendall(token)
    if transport == "tcp":
        return partial(_fetch, server, bytearray(_BLOCK))
    if not device:
        raise OSError("the job uses RDMA there, and no RDMA device here")
    pair = QueuePair(*device)
    server.sendall(pair.endpoint)
    server.settimeout(_WAITS_SECONDS)  # a busy peer is slow to load its drivers
    pair.connect(_receive(server, ENDPOINT.size))
    return partial(pair.write, seconds=_PATIENCE_SECONDS)


def _both_ways(
    server: socket.socket, transfer: _Transfer, seconds: float, counter: _Counter
) -> list[_Rounds]:
    there = _time_rounds(transfer, seconds, counter, ways=2)
    server.settimeout(_WAITS_SECONDS)
    server.sendall(_YOUR_TURN + _SECONDS.pack(seconds))
    _answer(server)
    [size] = _SIZE.unpack(_receive(server, _SIZE.size))
    return [there, _Rounds(*json.loads(_receive(server, size)))]


def _no_count() -> int:
    return 0


def _time_rounds(
    transfer: _Transfer, seconds: float, counter: _Counter = _no_count, ways: int = 1
) -> _Rounds:
    """One direction's, in its share of the time."""
    rounds, size, counted = _Rounds([], []), _MIN_ROUND, 0
    count, begun = counter(), time.perf_counter()
    start = begun
    while len(rounds.rates) < _ROUNDS.stop:
        transfer(size)
        took, new_count, end = time.perf_counter() - start, counter(), time.perf_counter()
        # The size grows at any time, since a stall or the job's burst can make a small round look long.
        if took < seconds / _ROUNDS.stop / 2 and size < MAX_WRITE:
            size *= 2
        else:
            rounds.rates.append(round(size / took))
            rounds.others.append(max(round((new_count - count) / (end - start) - size / took), 0))
            counted += new_count - count >= 0.9 * size
            if (end - begun) * ways > (seconds if len(rounds.rates) in _ROUNDS else _PATIENCE_SECONDS):
                break
        count, start = new_count, end
    # A counter that misses the probe's own bytes is the wrong one, or is updated only now and then.
    return rounds if counted > len(rounds.rates) / 2 else _Rounds(rounds.rates, [])


def _counter(options: list[str]) -> _Counter:
    """From `--counter FILE BYTES`: the file has the count, in units of so many bytes."""
    if "--counter" not in options:
        return _no_count
    path, unit, *_ = options[options.index("--counter") + 1 :]
    try:
        file = os.open(path, os.O_RDONLY)
    except OSError:
        return _no_count

    def read() -> int:
        try:
            return int(os.pread(file, 32, 0)) * int(unit)
        except (OSError, ValueError):
            return 0

    return read


def _fetch(server: socket.socket, scratch: bytearray, size: int) -> None:
    server.sendall(_SIZE.pack(size))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while size > 0:
        # For TCP, MSG_TRUNC throws the bytes away without copying them.
        count = server.recv_into(scratch, 0, socket.MSG_TRUNC)
        if not count:
            raise ConnectionError("the peer ended the probe")
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        size -= count


def _prepare(connection: socket.socket) -> None:
    connection.settimeout(_PATIENCE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("the peer ended the probe")
        data += more
    return data


def _main() -> None:
    # Not in arguments, where any user could read the token.
    host, port, token, transport, device, seconds, *listener = json.load(sys.stdin)
    counter = _counter(sys.argv)
    try:
        if listener:
            _serve(socket.socket(fileno=listener[0]), token.encode(), device, counter)
            return
        server = socket.create_connection((host, port), _PATIENCE_SECONDS)
        transfer = _transfers(server, token.encode(), transport, device)
        if "--both-ways" in sys.argv:
            print(json.dumps(_both_ways(server, transfer, seconds, counter)))
        else:
            print(_time_rounds(transfer, seconds).rates)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
