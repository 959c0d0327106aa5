"""Runs the Python that it is sent, and answers with `result` in JSON.

It listens on port 8000 at every address, and on 8001 at the address that its hostname has.
"""

import json
import select
import socket
import sys
import traceback

own = socket.gethostbyname(socket.gethostname())
listeners = [socket.create_server(("", 8000)), socket.create_server((own, 8001))]
state = {"sys": sys, "socket": socket}
while True:
    connection, _ = select.select(listeners, [], [])[0][0].accept()
    with connection, connection.makefile("rb") as asked:
        try:
            exec(asked.read(), state)
            answer = {"result": state.pop("result", None)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        connection.sendall(json.dumps(answer).encode())
