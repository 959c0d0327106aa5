"""`jobs/language_model.py` as a job and its replicas, on one machine. The test and the benchmark share it."""

import json
import secrets
import socket
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

from tests.exchange import JOBS

_PROMPT = "/?prompt=3,1,4,1,5,9,2,6&count=24"
_PATIENCE_SECONDS = 900


def _free_port():
    with socket.create_server(("", 0)) as free:
        return free.getsockname()[1]


def _lines(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)) as connection:
        connection.request("GET", path)
        with connection.getresponse() as response:
            yield from map(json.loads, response)


class Serving(ExitStack):
    def __init__(self, cluster, folder, python, device):
        super().__init__()
        self._cluster = cluster
        self._name, self.port = f"model-{secrets.token_hex(3)}", _free_port()
        self._command = [python, JOBS / "language_model.py", self.port, device]
        (cache := folder / self._name).mkdir()
        self._env = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}

    def start_cold(self):
        """Returns the seconds from the command to the first token, and the tokens."""
        run = ["run", "--job", self._name, "--detach", "--", *self._command]
        return self._time(self._name, self.port, run, env=self._env)

    def save(self):
        self._cluster.ranksnap("checkpoint", self._name)

    def end_compile_workers(self):
        list(_lines(self.port, "/lean"))

    def start_replica(self):
        """As `start_cold`, and its port."""
        name, port = f"{self._name}-{secrets.token_hex(2)}", _free_port()
        restore = ["restore", self._name, "--as", name, "--port", f"{self.port}={port}"]
        return *self._time(name, port, restore), port

    def _time(self, name, port, arguments, **options):
        self.callback(self._cluster.ranksnap, "kill", name, check=False)
        began = time.monotonic()
        with self._cluster.spawn(*arguments, **options) as command:
            while not command.poll() and time.monotonic() - began < _PATIENCE_SECONDS:
                with suppress(OSError):
                    # One that is tried before the release would wait a second for its repeat.
                    socket.create_connection(("127.0.0.1", port), timeout=0.05).close()
                    first = next(tokens := _lines(port, _PROMPT))
                    answer = time.monotonic() - began, [first, *tokens]
                    assert not command.wait(), command.stderr.read()
                    return answer
                time.sleep(0.02)
            raise AssertionError(command.communicate()[1] + self._cluster.logs(name))

    def check(self):
        with self:
            tokens = self.start_cold()[1]
            assert len(set(tokens)) > 1, "any process would give these"
            self.save()
            (saved,) = _lines(self.port, "/state")
            assert saved == {"served": 1, "graphs": 1, "skipped": 0}
            (_, first, one), (_, second, two) = self.start_replica(), self.start_replica()
            assert first == second == list(_lines(two, _PROMPT)) == tokens
            states = [state for port in (self.port, one, two) for state in _lines(port, "/state")]
            assert states == [saved | {"served": served} for served in (1, 2, 3)]
