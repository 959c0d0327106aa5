"""Lets a job look after state that cannot be saved from outside, such as CUDA IPC or an outside connection.

    from ranksnap import hooks

    hooks.on_checkpoint(database.close)
    hooks.on_restore(database.connect)
    for batch in batches:
        hooks.safepoint()
        train(batch)

Standard library only, so this one file can be copied into a training environment. Outside a ranksnap
job nothing is ever called. Hooks and safepoints belong to one process: a forked child starts with none.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import struct
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, TypeVar

__all__ = ["Replica", "on_checkpoint", "on_replica", "on_restore", "replica", "safepoint"]

_Hook = TypeVar("_Hook", bound=Callable[[], object])

_PROTOCOL = "ranksnap/1"
_VERSION = 1
_KINDS = ("checkpoint", "restore", "replica")


def on_checkpoint(hook: _Hook) -> _Hook:
    """Runs `hook` before each checkpoint. If it raises or is late, the checkpoint is rolled back."""
    _rank.register("checkpoint", hook)
    return hook


def on_restore(hook: _Hook) -> _Hook:
    """Runs `hook` whenever the job goes on after the checkpoint hooks: restored, resumed or rolled back."""
    _rank.register("restore", hook)
    return hook


def on_replica(hook: _Hook) -> _Hook:
    """Runs `hook` once in each new replica of this job, ahead of the restore hooks."""
    _rank.register("replica", hook)
    return hook


class Replica(NamedTuple):
    name: str
    of: str
    """The job that it began as a copy of."""
    checkpoint: str
    tag: str
    """Differs for each replica, also for two of one name."""
    variables: dict[str, str]
    """Those that its `ranksnap run --from` had, and that differ from its original's."""


def replica() -> Replica | None:
    """None unless this job is a replica."""
    try:
        with open(f"{os.environ['RANKSNAP_CONTROL']}/replica.json", "rb") as file:
            facts = json.load(file)
    except (KeyError, FileNotFoundError):
        return None
    return Replica(*(facts[field] for field in Replica._fields))


def safepoint() -> None:
    """Marks a place where the job may be saved. From the first call on, it is saved nowhere else.

    All ranks are held at the same call, so each must call it equally often, and from one thread.
    """
    _rank.safepoint()


class _Run:
    """One pass over the hooks of a kind."""

    def __init__(self, hooks: list[Callable[[], object]], stop_at_fault: bool) -> None:
        self._hooks = list(hooks)
        self._stop_at_fault = stop_at_fault
        self._faults: list[str] = []
        self._current = ""
        self.abandoned = False
        self.done = threading.Event()

    def perform(self) -> None:
        for hook in self._hooks:
            if self.abandoned or (self._faults and self._stop_at_fault):
                break
            self._current = getattr(hook, "__qualname__", None) or repr(hook)
            try:
                hook()
            except BaseException as error:
                self._faults.append(f"{self._current} raised {error!r}")
                traceback.print_exc()
        self.done.set()

    def outcome(self, seconds: float) -> str:
        """Empty if all went well."""
        if not self.done.wait(seconds):
            return f"{self._current or 'of an earlier checkpoint'} has not returned after {seconds:g} s"
        return "; ".join(self._faults)


class _Rank:
    def __init__(self) -> None:
        self._folder = os.environ.get("RANKSNAP_CONTROL")
        self._hooks: dict[str, list[Callable[[], object]]] = {kind: [] for kind in _KINDS}
        self._saved_as: Replica | None = None
        self._runs: queue.SimpleQueue[_Run] = queue.SimpleQueue()
        self._checkpoint: _Run | None = None
        self._listener: socket.socket | None = None
        self._starting = threading.Lock()
        self._changed = threading.Condition()
        self._safepoints = 0
        self._parked = False
        self._target: int | None = None

    def register(self, kind: str, hook: Callable[[], object]) -> None:
        if not callable(hook):
            raise TypeError(f"on_{kind} takes a function with no arguments, not {hook!r}")
        self._activate()
        self._hooks[kind].append(hook)

    def safepoint(self) -> None:
        if self._listener is None:
            self._activate()
        with self._changed:
            self._safepoints += 1
            self._parked = True
            try:
                self._changed.wait_for(lambda: not self._must_wait())
            finally:
                self._parked = False

    def forget(self) -> None:
        if self._listener:
            self._listener.close()

    def _must_wait(self) -> bool:
        return self._target is not None and self._safepoints >= self._target

    def _activate(self) -> None:
        with self._starting:
            if not self._folder or self._listener:
                return
            path = f"{self._folder}/hooks.{os.getpid()}"
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            listener = socket.socket(socket.AF_UNIX)
            listener.settimeout(None)
            listener.bind(path)
            listener.listen()
            self._listener = listener
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            threading.Thread(target=self._listen, args=(listener,), name="ranksnap", daemon=True).start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            threading.Thread(target=self._work, name="ranksnap-hooks", daemon=True).start()
            # The keeper makes this file and then lists the sockets: either it asks us, or we wait for it.
            while os.path.exists(f"{self._folder}/hooks.hold"):
                time.sleep(0.005)

    def _work(self) -> None:
        """Hooks have a thread of their own, so that one that hangs does not hang the job."""
        with contextlib.suppress(ImportError, AttributeError):
            import ctypes

            ctypes.CDLL(None).ranksnap_collectives_exempt_thread()
        while True:
            self._runs.get().perform()

    def _listen(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                time.sleep(0.1)  # Out of descriptors, for now.
                continue
            with connection, contextlib.suppress(OSError, ValueError):
                self._serve(connection)

    def _serve(self, connection: socket.socket) -> None:
        _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user not in (0, os.geteuid()):
            return
        connection.settimeout(10)
        request = b"".join(iter(lambda: connection.recv(4096), b"")).decode()
        header, _, body = request.partition("\n")
        status, text = self._handle(header.removeprefix(f"{_PROTOCOL} "), body)
        answer = f"{_PROTOCOL} {status} {_VERSION}\n{text}"
        connection.sendall(answer.encode("ascii", "backslashreplace"), socket.MSG_NOSIGNAL)
        connection.shutdown(socket.SHUT_RDWR)  # A child that a hook has forked holds the connection too.

    def _handle(self, verb: str, body: str) -> tuple[str, str]:
        if verb == "hold":
            return "ok", self._hold(int(body))
        if verb == "release":
            self._hold(None)
            return "ok", ""
        if verb == "checkpoint":
            return "ok", self._before(float(body))
        if verb == "restore":
            return "ok", self._after(float(body))
        return "unknown", ""

    def _hold(self, target: int | None) -> str:
        """Answers with the safepoint at which the rank waits, or else the first at which it can."""
        with self._changed:
            self._target = target
            self._changed.notify_all()
            if not self._safepoints:
                return ""
            if self._parked and self._must_wait():
                return f"safepoint {self._safepoints} 0\n"
            return f"safepoint {self._safepoints + (not self._parked)} 0\nmoving\n"

    def _before(self, seconds: float) -> str:
        if self._checkpoint is None:
            self._saved_as = replica()
            self._checkpoint = _Run(self._hooks["checkpoint"], stop_at_fault=True)
            self._runs.put(self._checkpoint)
        return self._checkpoint.outcome(seconds)

    def _after(self, seconds: float) -> str:
        before, self._checkpoint = self._checkpoint, None
        if before is None:
            return ""
        before.abandoned = True
        hung = not before.done.is_set()
        first = self._hooks["replica"] if replica() != self._saved_as else []
        run = _Run(first + self._hooks["restore"], stop_at_fault=False)
        self._runs.put(run)
        # Behind a hook that hangs they run whenever it returns, and the job does not wait for that.
        return "" if hung else run.outcome(seconds)


_rank = _Rank()


def _start_afresh() -> None:
    global _rank
    _rank.forget()
    _rank = _Rank()


os.register_at_fork(after_in_child=_start_afresh)
