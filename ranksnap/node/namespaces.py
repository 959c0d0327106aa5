"""The keeper's hold on a job's PID and mount namespaces, through their init."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

from ranksnap.model.errors import StepError
from ranksnap.node import syscalls, wire
from ranksnap.node.caller import Caller, open_mounts


class Namespaces:
    def __init__(self, caller: Caller | None, on_exit: Callable[[int | None], object]) -> None:
        """Copies the caller's mounts, or else the keeper's. `on_exit` gets None if init itself died."""
        self._caller = caller
        self._on_exit = on_exit
        self._replies: SimpleQueue[dict[str, str]] = SimpleQueue()
        self._closed = False
        syscalls.set_process_flag(syscalls.PR_SET_CHILD_SUBREAPER)  # so that `close` can wait for init
        self._socket, theirs = socket.socketpair()
        with theirs, ExitStack() as stack:
            mounts = []
            if caller and caller.pid:
                own = stack.enter_context(open(open_mounts(caller)))
                # Entering the namespace that the keeper is in already would only undo a chroot.
                if not os.path.samestat(os.fstat(own.fileno()), os.stat("/proc/self/ns/mnt")):
                    mounts.append(own.fileno())
            wire.send_json(self._socket, {}, mounts)
            command = [sys.executable, "-m", "ranksnap.node.init", str(theirs.fileno())]
            made = subprocess.run(command, pass_fds=[theirs.fileno()], stdout=subprocess.PIPE, check=False)
        frame = wire.receive(self._socket)
        if error := frame.json().get("error") if frame else "init exited":
            raise StepError(f"cannot make the job's namespaces ({error}). The agent must run as root.")
        self.init = int(made.stdout)
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def root(self) -> Path:
        """The job's `/`, as the keeper reaches it."""
        return Path(f"/proc/{self.init}/root")

    def enter(self, command: Sequence[str]) -> list[str]:
        """The command line that runs a program among the job's PIDs and mounts."""
        return ["nsenter", f"--target={self.init}", "--mount", "--pid", "--root", "--", *command]

    def start(self, argv: Sequence[str], env: dict[str, str], cwd: str, streams: Sequence[int]) -> None:
        """Starts PID 2 as the caller. Text is bytes, decoded as Latin-1."""
        assert self._caller
        with ExitStack() as stack:
            cgroups = [stack.enter_context(open(f"{c}/cgroup.procs", "w")) for c in self._caller.cgroups]
            order = {"argv": argv, "env": env, "cwd": cwd, "caller": self._caller.model_dump()}
            self._ask(order, [*streams, *(file.fileno() for file in cgroups)])

    def keep_free(self, pids: Iterable[int]) -> None:
        """Makes sure that what starts next in the job takes none of these ids."""
        self._ask({"pids": list(pids)})

    def close(self) -> None:
        """Ends every process of the job, and returns once they are gone."""
        if not self._closed:
            self._closed = True
            os.kill(self.init, signal.SIGKILL)
            os.waitpid(self.init, 0)

    def _ask(self, order: object, fds: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):
            wire.send_json(self._socket, order, fds)
        if error := self._replies.get().get("error"):
            raise StepError(f"cannot start the job: {error}")

    def _listen(self) -> None:
        while frame := wire.receive(self._socket):
            message = frame.json()
            if "exit" in message:
                self._on_exit(message["exit"])
            else:
                self._replies.put(message)
        self._replies.put({"error": "its init died"})
        if not self._closed:
            self._on_exit(None)
