"""A way to a real S3 server on which requests can fail as they do in a busy cloud."""

import http.client
import socket
import struct
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.storage.seaweed import BUCKET


class Flaky(ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status, "reset", "lost answer", "half an answer" or "silence"."""

    request_queue_size = 128

    def __init__(self, seaweed, prefix):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = seaweed.endpoint.removeprefix("http://")
        self.location = f"s3://{BUCKET}/{prefix}"
        self.environment = seaweed.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}
        self.fault = lambda method, path: None
        self.requests = []
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            return self._answer(fault, [("Content-Length", "0")], b"")
        if fault == "silence":
            return self.server.closed.wait()
        if fault == "reset":
            return self._reset()
        with closing(http.client.HTTPConnection(self.server.target)) as server:
            try:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                data = answer.read()
            except ConnectionError:
                return self._reset()
        if fault == "lost answer":
            return self._reset()
        headers = [pair for pair in answer.getheaders() if pair[0].lower() != "transfer-encoding"]
        return self._answer(answer.status, headers, data[: len(data) // 2] if fault else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
