"""slow_server.py SECONDS: takes that long to warm up, and then answers /N with the Nth of its hashes."""

import hashlib
import json
import secrets
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

START = secrets.token_hex(8)
TABLE = [hashlib.sha256(f"{START} {n}".encode()).hexdigest() for n in range(100_000)]
COMPILED = Path("/var/cache/compiled")
COMPILED.write_text(START)
time.sleep(float(sys.argv[1]))
asked = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        asked.extend([int(self.path[1:])] if self.path[1:] else [])
        answer = {"start": START, "on_disk": COMPILED.read_text(), "hashes": {n: TABLE[n] for n in asked}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


HTTPServer(("", 8000), Handler).serve_forever()
