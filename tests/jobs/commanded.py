"""commanded.py PORT: runs the Python that is sent to the port, and answers with its last line's value."""

import ast
import json
import socket
import sys
import threading


def answer(listener, word):
    """From now on, whoever connects to the listener is told `word()`."""

    def serve():
        while True:
            with listener.accept()[0] as connection:
                connection.sendall(json.dumps(word()).encode())

    threading.Thread(target=serve, daemon=True).start()


def call(address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as connection:
        connection.connect(address)
        return json.loads(connection.recv(999))


def main(listener):
    while True:
        with listener.accept()[0] as connection, connection.makefile() as order:
            *first, last = ast.parse(order.read()).body
            try:
                exec(compile(ast.Module(first, []), "order", "exec"), globals())
                value = eval(compile(ast.Expression(last.value), "order", "eval"), globals())
            except Exception as error:
                value = f"{type(error).__name__}: {error}"
            connection.sendall(json.dumps(value, default=str).encode())


main(socket.create_server(("", int(sys.argv[1]))))
