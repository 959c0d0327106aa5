"""A real S3 server on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
from obstore.exceptions import BaseError
from obstore.store import S3Store

from ranksnap.toolchain.programs import from_conda_forge

BUCKET = "checkpoints"
_KEY, _SECRET = "ranksnap", "not-a-secret"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Seaweed:
    def __init__(self, folder: Path):
        self._folder = folder
        self._weed = from_conda_forge("seaweedfs", ">=4", print) / "weed"
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            self._ports = {name: s.getsockname()[1] for name, s in zip(_PORTS, sockets, strict=True)}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        # With keys given, no client goes looking for credentials anywhere else.
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": "us-east-1",
        }

    def client(self, prefix=None):
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.endpoint,
            access_key_id=_KEY,
            secret_access_key=_SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def __enter__(self):
        keys = [{"accessKey": _KEY, "secretKey": _SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            **self._ports,
            "dir": self._folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with open(self._folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [self._weed, "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder)},
                stdout=log,
                stderr=log,
            )
        try:
            self._wait_until_writable()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    def _wait_until_writable(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                httpx.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}/", trust_env=False)
                self.client().put("ready", bytes(4096))
                return
            except (httpx.TransportError, BaseError, FileNotFoundError):
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise AssertionError((self._folder / "log").read_text()[-4000:]) from None
                time.sleep(0.1)
