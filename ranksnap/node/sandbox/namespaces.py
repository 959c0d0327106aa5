"""The keeper's hold on a job's PID and mount namespaces, through their init."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, cast

from ranksnap.model.errors import StepError
from ranksnap.node.linux import cgroups, processes, python, syscalls, tracing, wire
from ranksnap.node.linux.caller import Caller, opened_mounts
from ranksnap.node.sandbox.creations import Creations, CreationsMemo
from ranksnap.node.sandbox.init_protocol import Answer, Order, Setup, Spawn, User, report


class NamespacesMemo(NamedTuple):
    init: int
    pidfd: int
    lifeline: int
    filters: list[str]
    creations: CreationsMemo


class Namespaces:
    def __init__(
        self,
        caller: Caller | None,
        on_exit: Callable[[int | None], object],
        root: Path | None = None,
        memo: NamespacesMemo | None = None,
    ) -> None:
        """Copies the caller's mounts, or else the keeper's. `on_exit` gets None if init itself died.

        `root` is a mount among them that takes the place of `/`. With a `memo`, the namespaces exist, and
        their init turns to this process once the last keeper's socket has been closed.
        """
        self.container = bool(caller and caller.container)
        self.has_nodes_files = not (self.container or root)
        self.chooser = (caller.uid, caller.gid, caller.groups) if caller and caller.user_namespace else None
        """The user who has chosen the mounts, and can still move them about."""
        self._on_exit = on_exit
        self._turn = threading.Lock()
        self._answers: SimpleQueue[Answer | None] = SimpleQueue()
        """None once init has died."""
        self._closed = False
        self.creations = Creations(self._ask)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.init = self._take_over(memo, theirs) if memo else self._make(caller, root, theirs)
        self.root = Path(f"/proc/{self.init}/root")
        """The job's `/`, as the keeper reaches it."""
        threading.Thread(target=self._listen, daemon=True).start()

    def _make(self, caller: Caller | None, root: Path | None, theirs: socket.socket) -> int:
        self._filters = _filters(caller.pid) if caller and caller.pid and self.container else []
        syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)  # so that `close` can reap init
        self._lifeline, far_end = socket.socketpair()
        with theirs, far_end, opened_mounts(caller) as mounts:
            setup = Setup(container=self.container, root=str(root) if root else None, chooser=self.chooser)
            wire.send_json(self._socket, setup, mounts)
            fds = [theirs.fileno(), far_end.fileno()]
            command = [*python.bare("ranksnap.node.init"), *map(str, fds)]
            made = subprocess.run(command, pass_fds=fds, stdout=subprocess.PIPE, check=False)
        frame = wire.receive(self._socket)
        ready = report(frame) if frame else wire.Failed(kind="error", error="init exited")
        if ready["kind"] == "error":
            raise StepError(f"cannot make the job's namespaces: {ready['error']}. See docs/limits.md.")
        self._pidfd = os.pidfd_open(init := int(made.stdout))
        return init

    def _take_over(self, memo: NamespacesMemo, theirs: socket.socket) -> int:
        self._filters, self._pidfd = memo.filters, memo.pidfd
        self._lifeline = socket.socket(fileno=memo.lifeline)
        self.creations.take_over(memo.creations)
        with suppress(ConnectionError):
            wire.send(self._lifeline, b"", fds=[theirs.fileno()])
        # The pid of an init that has ended may be another process's by now, and none has 0.
        return 0 if processes.ends_within(self._pidfd, 0) else memo.init

    def memo(self) -> NamespacesMemo:
        lifeline = self._lifeline.fileno()
        return NamespacesMemo(self.init, self._pidfd, lifeline, self._filters, self.creations.memo())

    def start(
        self, caller: Caller, argv: Sequence[str], env: dict[str, str], cwd: str, streams: Sequence[int]
    ) -> None:
        """Starts PID 2 as the caller. Text is bytes, decoded as Latin-1."""
        user = cast(User, caller.model_dump())
        order = Spawn(verb="start", caller=user, filters=self._filters, argv=argv, env=env, cwd=cwd)
        self._spawn(order, streams)

    def run(self, caller: Caller, argv: Sequence[str], streams: Sequence[int]) -> int:
        """Runs a program beside the job, with the job's rights, and returns its exit code."""
        # What it writes is not for the job's memory limit to bear. A container's program stays confined.
        user = cast(User, (caller if self.container else caller.remote()).model_dump())
        order = Spawn(verb="run", caller=user, filters=self._filters, argv=argv, env={}, cwd="/")
        return self._spawn(order, streams)

    def before_restore(self, pids: Iterable[int]) -> None:
        """Makes sure that what starts next in the job takes none of these ids."""
        self._order({"verb": "before restore", "pids": list(pids)})

    def forbid_links(self) -> None:
        """Until `after_restore`. An image's paths hold no links, so one that is there now is a diversion."""
        self._order({"verb": "forbid links"})

    def after_restore(self) -> None:
        """Called before the restored processes can run."""
        self._order({"verb": "after restore"})

    def hide_devices(self, paths: Collection[str]) -> None:
        """The job can no longer open them."""
        if paths:
            self._order({"verb": "hide devices", "paths": list(paths)})

    def close(self) -> None:
        """Ends every process of the job, and returns once they are gone."""
        if not self._closed:
            self._closed = True
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            processes.ends_within(self._pidfd, None)
            with suppress(ChildProcessError):  # after a keeper's death, it is the deputy's child
                os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)

    def _spawn(self, order: Spawn, streams: Sequence[int]) -> int:
        with ExitStack() as stack:
            entrances = [stack.enter_context(cgroups.entrance(group)) for group in order["caller"]["cgroups"]]
            return self._order(order, [*streams, *(file.fileno() for file in entrances)])

    def _order(self, order: Order, fds: Sequence[int] = ()) -> int:
        answer = self._ask(order, fds)
        if answer["kind"] == "error":
            raise StepError(f"the job's init failed: {answer['error']}")
        return answer["code"]

    def _ask(self, order: Order, fds: Sequence[int] = (), patience: float | None = None) -> Answer:
        """`patience` is only for a job that is being ended: a late answer would go to the next order."""
        if self._turn.acquire(timeout=patience or -1):
            try:
                with suppress(ConnectionError):
                    wire.send_json(self._socket, order, fds)
                with suppress(Empty):
                    if answer := self._answers.get(timeout=patience):
                        return answer
                    self._answers.put(None)
            finally:
                self._turn.release()
        raise StepError("the job's init has died, or does not answer")

    def _listen(self) -> None:
        while frame := wire.receive(self._socket):
            message = report(frame)
            if message["kind"] == "exit":
                self._on_exit(message["exit"])
            else:
                self._answers.put(message)
        self._answers.put(None)
        if not self._closed:
            self._on_exit(None)


def _filters(pid: int) -> list[str]:
    try:
        filtered = processes.read_status(pid).get("Seccomp", "0") != "0"
        return [program.hex() for program in tracing.seccomp_filters(pid)] if filtered else []
    except OSError as error:
        raise StepError(
            f"cannot read the container's seccomp profile ({error.strerror}). Run the agent with none."
        ) from None
