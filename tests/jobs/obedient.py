"""Runs each piece of Python that appears in its folder, and writes the value of its last line beside it."""

import ast
import fcntl
import itertools
import json
import socket
import struct
import sys
import threading
import time
from pathlib import Path


def family_of(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def serve(word, host="", port=0):
    """Answers each line with `word` and the two addresses that it sees. Returns its own."""
    listener = socket.create_server((host, port), family=family_of(host), dualstack_ipv6=host == "::")

    def talk(connection):
        with connection, connection.makefile() as lines:
            for _ in lines:
                seen = word, connection.getsockname()[:2], connection.getpeername()[:2]
                connection.sendall(json.dumps(seen).encode())

    in_background(lambda: in_background(talk, listener.accept()[0], once=True))
    return listener.getsockname()[:2]


def serve_datagrams(word, host="", port=0):
    sock = socket.socket(family_of(host), socket.SOCK_DGRAM)
    sock.bind((host, port))

    def answer():
        sender = sock.recvfrom(9)[1]
        sock.sendto(json.dumps([word, sender[:2]]).encode(), sender)

    in_background(answer)
    return sock.getsockname()[:2]


def in_background(work, *arguments, once=False):
    def repeat():
        for _ in [0] if once else itertools.count():
            work(*arguments)

    threading.Thread(target=repeat, daemon=True).start()


def ask(connection):
    """The server's word, once both ends are seen to agree on their addresses."""
    connection.sendall(b"\n")
    word, there, here = json.loads(connection.recv(999))
    ours = connection.getpeername()[:2], connection.getsockname()[:2]
    theirs = [(ip.removeprefix("::ffff:"), port) for ip, port in (there, here)]
    return (
        word if theirs == [(ip.removeprefix("::ffff:"), port) for ip, port in ours] else [word, theirs, ours]
    )


def call(host, port):
    with socket.create_connection((host, port), timeout=20) as connection:
        return ask(connection)


def reach(host, port):
    """The server's word, and the address that the connection shows for it."""
    with socket.create_connection((host, port), timeout=20) as connection:
        connection.sendall(b"\n")
        return json.loads(connection.recv(999))[0], connection.getpeername()[0]


def send(host, port):
    """The server's word, and the address that it came from."""
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as sock:
        sock.settimeout(20)
        sock.sendto(b".", (host, port))
        data, sender = sock.recvfrom(999)
        return json.loads(data)[0], *sender[:2]


def address_of(interface):
    with socket.socket() as sock:
        return socket.inet_ntoa(fcntl.ioctl(sock, 0x8915, struct.pack("40s", interface.encode()))[20:24])


def main(folder):
    for turn in itertools.count():
        while not (order := folder / f"order{turn}").exists():
            time.sleep(0.02)
        *first, last = ast.parse(order.read_text()).body
        try:
            exec(compile(ast.Module(first, []), "order", "exec"), globals())
            value = eval(compile(ast.Expression(last.value), "order", "eval"), globals())
        except Exception as error:
            value = f"{type(error).__name__}: {error}"
        (folder / "draft").write_text(json.dumps(value))
        (folder / "draft").replace(folder / f"value{turn}")


main(Path(sys.argv[1]))
