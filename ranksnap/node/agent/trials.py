"""Starts the built-in job of `doctor --trial` on this node, and carries orders to its ranks."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ranksnap import paths
from ranksnap.model.errors import Refused, StepError
from ranksnap.model.trial import RankAnswer, RankOrder, TrialOrders, TrialStart
from ranksnap.node.agent import keepers
from ranksnap.node.agent.agent import Agent
from ranksnap.node.gpu.driver import BusyGpu, Driver
from ranksnap.node.linux import wire
from ranksnap.node.linux.caller import identify
from ranksnap.node.sandbox import shm
from ranksnap.node.sandbox.streams import read_log
from ranksnap.node.state.job_folder import JobFolder
from ranksnap.node.state.keeper_protocol import Launch, RemoteLaunch
from ranksnap.settings import Settings

_COMMAND = (sys.executable, "-Pm", "ranksnap.node.trial")
_SOCKETS = shm.FOLDER / "trial"
_INHERITED = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
"""The job gets no other variable of the agent's, since those hold its credentials."""
_INVENTORY_SECONDS = 60
_START_SECONDS = 180
_END_SECONDS = 20
_SPARE_BYTES = 2 << 30
"""More than the driver keeps for itself on an idle GPU, and than the contexts of a rank and a holder take."""


class Trials:
    def __init__(self, settings: Settings, agent: Agent) -> None:
        self._settings = settings
        self._agent = agent
        self._plain: dict[str, subprocess.Popen[bytes]] = {}
        """The runs without ranksnap. They end with the agent, which holds their standard input."""

    def obstacles(self, mib: int) -> dict[str, str]:
        """Why a GPU is not for the trial, by UUID."""
        found = Driver(paths.tools(), _INVENTORY_SECONDS).inventory()
        return {gpu.uuid: reason for gpu in found.gpus if (reason := _obstacle(gpu, mib))}

    def demand_allowed(self) -> None:
        if not self._settings.remote_launch:
            raise Refused(f"{self._settings.node} starts nothing from afar: see RANKSNAP_REMOTE_LAUNCH.")

    async def start(self, start: TrialStart) -> None:
        self.demand_allowed()
        if not start.as_job:
            (folder := _folder(start.name)).mkdir(mode=0o700, parents=True)
            with (folder / "output.log").open("wb") as log:
                self._plain[start.name] = subprocess.Popen(
                    [*_COMMAND, ".", str(start.ranks), "tied"],
                    cwd=folder,
                    env=_environment(),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            return
        launch = Launch(
            job=start.name,
            size=start.size,
            index=start.index,
            detach=True,
            argv=tuple(map(_latin, (*_COMMAND, str(_SOCKETS), str(start.ranks)))),
            env={name: _latin(value) for name, value in _environment().items()},
            cwd="/",
        )
        ours, theirs = socket.socketpair()
        with ours, theirs:
            caller = identify(ours).remote()
        await self._agent.launch_for(RemoteLaunch(launch=launch, caller=caller))

    async def tell(self, told: TrialOrders) -> list[RankAnswer]:
        """Ranks measure one after another, and do all else at once."""
        asks = (self._ask(told, number, order) for number, order in enumerate(told.orders))
        if told.orders[0].verb == "measure":
            return [await ask for ask in asks]
        return list(await asyncio.gather(*asks))

    async def end_plain(self, name: str) -> None:
        """Returns once its GPUs are free again."""
        if process := self._plain.pop(name, None):
            assert process.stdin
            process.stdin.close()
            try:
                await asyncio.to_thread(process.wait, _END_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        shutil.rmtree(_folder(name), ignore_errors=True)

    async def _ask(self, told: TrialOrders, number: int, order: RankOrder) -> RankAnswer:
        who = f"rank {number} on {self._settings.node}"
        deadline = time.monotonic() + (_START_SECONDS if order.verb == "prepare" else 0)
        while not (connection := await self._connect(told, number)):
            if time.monotonic() > deadline or self._has_ended(told):
                raise StepError(f"{who} is not there{await self._last_words(told)}")
            await asyncio.sleep(0.1)
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        try:
            data = order.model_dump_json().encode()
            writer.write(wire.HEADER.pack(wire.MESSAGE, len(data)) + data)
            answer = RankAnswer.model_validate_json((await reader.read())[wire.HEADER.size :])
        except (ConnectionError, ValueError):
            raise StepError(f"{who} did not answer{await self._last_words(told)}") from None
        finally:
            writer.close()
        if answer.error:
            raise StepError(f"{who}: {answer.error}")
        return answer

    async def _connect(self, told: TrialOrders, number: int) -> socket.socket | None:
        folders = [_folder(told.name)]
        if told.keeper:
            first = (await keepers.census(told.keeper)).processes[:1]
            folders = [shm.seen_from(Path(f"/proc/{process.pid}/root"), _SOCKETS) for process in first]
        with suppress(IndexError, FileNotFoundError, ConnectionError):
            return wire.connect(folders[0] / str(number))
        return None

    def _has_ended(self, told: TrialOrders) -> bool:
        if told.keeper:
            return JobFolder.of(told.keeper).departure() is not None
        process = self._plain.get(told.name)
        return not process or process.poll() is not None

    async def _last_words(self, told: TrialOrders) -> str:
        deadline = time.monotonic() + _END_SECONDS
        while not self._has_ended(told) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        log = JobFolder.of(told.keeper).log if told.keeper else _folder(told.name) / "output.log"
        lines = read_log(log).decode(errors="replace").splitlines()[-3:]
        return f". The job's last words: {' / '.join(line.strip()[:300] for line in lines)}" if lines else ""


def _obstacle(gpu: BusyGpu, mib: int) -> str | None:
    # The driver may not list the processes of other containers, but it counts their memory.
    if gpu.users or gpu.used > _SPARE_BYTES:
        return "another process is using it"
    if gpu.free < (mib << 20) + _SPARE_BYTES:
        return f"it has {gpu.free >> 20:,} MiB free, and the trial needs {mib + (_SPARE_BYTES >> 20):,}"
    return None


def _folder(name: str) -> Path:
    return paths.node_dir() / "trials" / name


def _environment() -> dict[str, str]:
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if (driver := Driver(paths.tools(), _INVENTORY_SECONDS)).installed:
        folders = (driver.environment["LD_LIBRARY_PATH"], env.get("LD_LIBRARY_PATH"))
        env |= {"LD_LIBRARY_PATH": ":".join(filter(None, folders)), "CUDA_CACHE_DISABLE": "1"}
    return env


def _latin(text: str) -> str:
    return os.fsencode(text).decode("latin-1")
