"""The services of one home. Nothing supervises them: starting them again starts what has died."""

import os
import secrets
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from http.client import HTTPException
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import unquote

from ranksnap import paths, settings_file
from ranksnap.lab.agent import RANKSNAP, Agent
from ranksnap.lab.daemon import Daemon, write_private
from ranksnap.lab.endpoints import LOOPBACK, Endpoints, is_free, port_of
from ranksnap.lab.postgres import Postgres
from ranksnap.model.errors import Refused
from ranksnap.toolchain import programs
from ranksnap.toolchain.cache import locked
from ranksnap.toolchain.commands import Say

Service = Literal["postgres", "temporal", "server", "agent"]
SERVICES: tuple[Service, ...] = get_args(Service)
_NO_FILE = {settings_file.VARIABLE: os.devnull}
"""What a settings file held is passed on as variables, less what a node must not see."""


def _answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=5).close()
    except (OSError, HTTPException):
        return False
    return True


class Services:
    """`environment` is what the server and the agent start with, and by default the caller's."""

    def __init__(self, home: Path, say: Say, environment: Mapping[str, str] | None = None) -> None:
        self.home = home
        self.environment = dict(os.environ if environment is None else environment)
        self._say = say
        self._postgres = Postgres(home)
        self._agent = Agent(home, "agent", Path(self._setting("NODE_DIR", home / "node")).absolute())

    def _setting(self, name: str, default: Path) -> str:
        return self.environment.get(f"RANKSNAP_{name}") or str(default)

    @property
    def store(self) -> str:
        store = self._setting("STORE", self.home / "store")
        store = unquote(store.removeprefix("file://")) if store.startswith("file:///") else store
        return store if "://" in store else str(Path(store).expanduser().absolute())

    @property
    def endpoints(self) -> Endpoints:
        endpoints = Endpoints.read(self.home)
        if not endpoints:
            raise Refused(f"nothing has been started in {self.home}. Run `ranksnap up`.")
        return endpoints

    def exclusive(self) -> AbstractContextManager[None]:
        """Held by a command while it starts or stops anything in this home."""
        try:
            (self.home / "run").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Refused(f"cannot keep state in {self.home}: {error.strerror}. Set RANKSNAP_HOME.") from None
        return locked(self.home / "run/lock")

    def pids(self) -> dict[Service, int]:
        """Of the services that are running."""
        return {name: pid for name in SERVICES if (pid := Daemon(self.home, name).pid)}

    def start(self, *names: Service) -> Endpoints:
        """Starts those of `names` that are not running, and returns when all of them answer."""
        endpoints = self._settle_endpoints()
        ready: dict[Service, Callable[[], bool]] = {
            "postgres": self._postgres.ready,
            "temporal": lambda: _answers(f"{endpoints.temporal_ui}/api/v1/namespaces/default"),
            "server": self.server_answers,
            "agent": self._agent.ready,
        }
        stages: tuple[tuple[Service, ...], ...] = (("temporal", "postgres"), ("server", "agent"))
        for stage in stages:
            wanted = [name for name in stage if name in names]
            for name in wanted:
                if name not in self.pids():
                    self._launch(name, endpoints)
                    if name != "agent":  # whose uploads must not take the processor from the job
                        Daemon(self.home, name).put_ahead_of_jobs()
            for name in wanted:
                Daemon(self.home, name).wait_until(ready[name])
        return endpoints

    def server_answers(self) -> bool:
        return _answers(f"{self.endpoints.api}/v1/health")

    def stop(self, *names: Service) -> None:
        """Stopping the agent ends its jobs."""
        if "agent" in names:
            self._agent.stop()
        for name in ("server", "temporal"):
            if name in names:
                Daemon(self.home, name).stop()
        if "postgres" in names:
            self._postgres.stop()

    def node_environment(self) -> dict[str, str]:
        """The settings of this machine as a node."""
        return {
            **_NO_FILE,
            "RANKSNAP_HOME": str(self.home),
            "RANKSNAP_NODE_DIR": str(self._agent.node_dir),
            "RANKSNAP_STORE": self.store,
            "RANKSNAP_TOOLS": str(paths.tools()),
            "RANKSNAP_TEMPORAL": self.endpoints.temporal,
            "RANKSNAP_API": self.endpoints.api,
        }

    def _settle_endpoints(self) -> Endpoints:
        old = Endpoints.read(self.home)
        if old and (self.pids() or all(map(is_free, old.ports()))):
            return old
        if not old and self._postgres.exists():
            raise Refused(
                f"{self.home} has a database, but endpoints.json with its password is gone. "
                "Put the file back, or use another home."
            )
        endpoints = Endpoints.choose(keep_secrets_of=old)
        endpoints.write(self.home)
        return endpoints

    def _launch(self, name: Service, endpoints: Endpoints) -> None:
        self._say(f"Starting {name}")
        if name == "postgres":
            self._postgres.start(programs.postgresql(self._say), endpoints.database)
        elif name == "temporal":
            self._launch_temporal(endpoints)
        elif name == "server":
            settings = {f"RANKSNAP_{key.upper()}": value for key, value in endpoints.model_dump().items()}
            settings |= {"RANKSNAP_HOME": str(self.home), "RANKSNAP_STORE": self.store, **_NO_FILE}
            settings["RANKSNAP_RECOVERY_KEY"] = self.recovery_key()
            Daemon(self.home, name).start([*RANKSNAP, "server"], self.environment | settings)
        else:
            self._agent.start(self.environment | self.node_environment())

    def recovery_key(self) -> str:
        if given := self.environment.get("RANKSNAP_RECOVERY_KEY"):
            return given
        if not (file := self.home / "recovery.key").exists():
            write_private(file, f"{secrets.token_hex(32)}\n")
        return file.read_text().strip()

    def _launch_temporal(self, endpoints: Endpoints) -> None:
        folder = self.home / "temporal"
        folder.mkdir(mode=0o700, exist_ok=True)
        options = {
            "db-filename": folder / "temporal.db",
            "ip": LOOPBACK,
            "port": port_of(endpoints.temporal),
            "ui-port": port_of(endpoints.temporal_ui),
            "namespace": self.environment.get("RANKSNAP_TEMPORAL_NAMESPACE") or "default",
        }
        flags = [f"--{key}={value}" for key, value in options.items()]
        # Otherwise each step of a pause would wait for a sync of the disk that CRIU is filling.
        flags += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=NORMAL"]
        # A node's queue has one poller, which a task in another partition can miss for a minute.
        for use in ("Read", "Write"):
            flags.append(f"--dynamic-config-value=matching.numTaskqueue{use}Partitions=1")
        argv = [str(programs.temporal(self._say)), "server", "start-dev", *flags]
        Daemon(self.home, "temporal").start(argv, {"HOME": str(folder)})
