"""What `ranksnap run` does once it has its request: it calls the agent, and then attends the job."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from ranksnap import paths
from ranksnap.model.errors import RankLost, RanksnapError, Refused, Unavailable
from ranksnap.node.linux import wire
from ranksnap.node.state.run_protocol import LaunchRequest, Signal, StopRequest, Waiting, notice

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ENDINGS = {
    "stopped": "was checkpointed and stopped. Go on with `ranksnap restore {job}`, or `run --restore`.",
    "killed": "was killed.",
    "lost": "was lost on this node.",
}
_AGENT_SECONDS = 10.0
"""How long a signal waits for an agent that is being restarted."""
_POD_SECONDS = 600.0
"""How long a pod waits for one, also to start. The agent's next pod may have to pull its image first."""
_POD_TRIES = 5
_RETRY_SECONDS = 0.5


class _CalledOff(Exception):
    pass


class _AgentGone(Unavailable):
    pass


class Attendant:
    def __init__(
        self,
        job: str,
        checkpoint_on: Collection[int] = (),
        on_early: Callable[[], None] = lambda: None,
        agent_seconds: float | None = None,
    ) -> None:
        """`on_early` is called when a restore has to wait for other nodes."""
        self._job = job
        self._checkpoint_on = checkpoint_on
        self._on_early = on_early
        self._agent_seconds = agent_seconds or _POD_SECONDS
        self._connection: socket.socket
        self._keeper: str | None = None
        self._waiting = False
        self._in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        self._signals: list[int] = []
        """Those that ask for a checkpoint, and have had no answer. Repeats join the first."""

    @property
    def has_started(self) -> bool:
        return self._keeper is not None

    def attend(self, request: LaunchRequest) -> int | None:
        """Returns the exit code, or None for a job that runs on detached."""
        for number in self._checkpoint_on:
            signal.signal(number, self._on_trigger)
        try:
            for _ in range(_POD_TRIES - 1 if self._in_pod else 0):
                with suppress(_AgentGone):
                    return self._ask(request)
            return self._ask(request)
        except _CalledOff:
            _say(f"job {self._job} was told to stop before it had resumed. Its checkpoint is as it was.")
            return os.EX_TEMPFAIL

    def _ask(self, request: LaunchRequest) -> int | None:
        self._waiting = False
        with self._wait_for_agent() as self._connection:
            with suppress(ConnectionError):  # a refusal can come before the request is all sent
                wire.send_json(self._connection, request)
            return self._listen(request["detach"])

    def _wait_for_agent(self) -> socket.socket:
        """A socket at which nobody listens is that of an agent whose pod is being replaced."""
        for tried in range(round(self._agent_seconds / _RETRY_SECONDS) if self._in_pod else 0):
            try:
                return wire.connect(paths.agent_socket())
            except ConnectionRefusedError:
                _say(None if tried else f"job {self._job} waits for this node's agent, to start.")
            except OSError:
                break
            if self._signals:
                self._call_off()
            time.sleep(_RETRY_SECONDS)
        return _connect()

    def _listen(self, detach: bool) -> int | None:
        while frame := wire.receive(self._connection, with_fds=True):
            if frame.kind != wire.MESSAGE:
                with suppress(OSError):  # the job's log still gets it
                    _write(frame.kind, frame.data)
                continue
            message = notice(frame)
            match message["kind"]:
                case "error":
                    raise Refused(message["error"])
                case "waiting":
                    self._wait(message)
                case "started":
                    _say(message["warning"])
                    if detach:
                        return None
                    self._begin(message.get("keeper", ""), frame.fds[0])
                case "ended":
                    if ending := _ENDINGS.get(message["reason"]):
                        _say(f"job {self._job} {ending.format(job=self._job)}")
                    return message["exit"]
        if self._keeper is None:
            raise _AgentGone(f"the agent went away before job {self._job} started. See its log.")
        raise RankLost(f"the keeper of job {self._job} died, and the job with it.")

    def _wait(self, message: Waiting) -> None:
        _say(message["note"])
        self._waiting = message["waiting"]
        if self._waiting and self._signals:
            self._call_off()
        if message["early"]:
            self._on_early()

    def _call_off(self) -> None:
        self._waiting = False
        raise _CalledOff

    def _begin(self, keeper: str, job_input: int) -> None:
        for number in FORWARDED:
            if number not in self._checkpoint_on and signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda number, _: self._send({"signal": number}))
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, a terminal then reads as empty
        threading.Thread(target=_feed, args=(job_input,), daemon=True).start()
        self._keeper = keeper
        if self._signals:
            threading.Thread(target=self._save, daemon=True).start()

    def _on_trigger(self, number: int, _: object) -> None:
        """One that comes while the job is being started or restored takes effect when it runs."""
        if self._waiting:
            self._call_off()
        self._signals.append(number)
        if self._keeper is not None and len(self._signals) == 1:
            threading.Thread(target=self._save, daemon=True).start()

    def _save(self) -> None:
        if error := self._ask_to_stop():
            _say(f"job {self._job} was not saved, so it gets the signal: {error}")
            unanswered, self._signals = self._signals, []
            for number in dict.fromkeys(unanswered):
                self._send({"signal": number, "unsaved": True})

    def _ask_to_stop(self) -> str | None:
        request = json.dumps(StopRequest(job=self._job, keeper=self._keeper or "")).encode()
        patience = _POD_SECONDS if self._in_pod else _AGENT_SECONDS
        note = f"job {self._job} waits for this node's agent, to be saved." if self._in_pod else None
        deadline = time.monotonic() + patience
        while True:
            try:
                with _connect() as agent:
                    wire.send(agent, request, wire.STOP)
                    if frame := wire.receive(agent):
                        answer = notice(frame)
                        return answer["error"] if answer["kind"] == "error" else None
                deadline = time.monotonic() + patience
            except (RanksnapError, OSError) as error:
                if time.monotonic() > deadline:
                    return str(error)
                _say(note)
                note = None
            time.sleep(_RETRY_SECONDS)

    def _send(self, message: Signal) -> None:
        with suppress(OSError):
            wire.send_json(self._connection, message)


def attend_in_background(job: str, request: LaunchRequest) -> None:
    """For `--restore --detach`: if other nodes have yet to come, a child waits for them, and this returns.

    The child is the caller from the start, since the job takes its mounts and cgroups from a live process.
    """
    heard, tell = os.pipe()
    if child := os.fork():
        os.close(tell)
        if not os.read(heard, 1):
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))  # the child has said all
        return

    def let_go() -> None:
        with suppress(OSError), open(os.devnull, "r+b") as nothing:
            os.setsid()
            for fd in range(3):
                os.dup2(nothing.fileno(), fd)
            os.write(tell, b".")

    Attendant(job, on_early=let_go).attend(request)


def _say(note: str | None) -> None:
    if note:
        with suppress(OSError):
            _write(2, f"ranksnap: {note}\n".encode(errors="replace"))


def _connect() -> socket.socket:
    try:
        return wire.connect(paths.agent_socket())
    except OSError as error:
        raise Unavailable(
            f"no agent answers at {paths.agent_socket()} ({error.strerror}). "
            "Start one with `ranksnap up` or `ranksnap agent`."
        ) from None


def _feed(job_input: int) -> None:
    with suppress(OSError):
        while data := os.read(0, 1 << 16):
            _write(job_input, data)
    os.close(job_input)


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
