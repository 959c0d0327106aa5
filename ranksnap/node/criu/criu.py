"""Runs CRIU among a job's mounts and PIDs, through its RPC interface.

CRIU is never signalled, since that can kill the job. It has a session of its own, and when the keeper
must give up, it answers CRIU's next notice with a failure, and CRIU cleans up.
"""

import os
import re
import signal
import socket
import subprocess
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ranksnap.model.errors import StepError
from ranksnap.node.criu import refill
from ranksnap.node.criu.folder import GHOST_LIMIT, message_types
from ranksnap.node.linux import cgroups, processes
from ranksnap.node.linux.caller import Caller
from ranksnap.node.linux.syscalls import closing
from ranksnap.node.sandbox.init_protocol import LEADER
from ranksnap.node.sandbox.namespaces import Namespaces

_ERROR = re.compile(r"Error \([^)]*\): (.+)")
_HARMLESS = ("Can't setup RLIMIT_NOFILE", "Dumping FAILED", "Restoring FAILED")
_KEEPER_PLUGIN = "ranksnap_keeper.so"
_CAP_SYS_RESOURCE = 24


class Criu:
    def __init__(self, tools: Path, namespaces: Namespaces, log: Path, *, log_is_kept: bool = True) -> None:
        self._tools = tools
        self._namespaces = namespaces
        self.log = log
        self._see_log = f" (its log is {log})" if log_is_kept else ""
        self._process: subprocess.Popen[bytes] | None = None
        self._request = message_types(tools)["criu_req"]
        self._response = message_types(tools)["criu_resp"]

    def dump(
        self, images: Path, before: Callable[[], None], after: Callable[[], None], *, pages: bool = True
    ) -> None:
        """Leaves the job as it finds it. `--leave-stopped` would leave its sockets in repair mode.

        `before` runs once CRIU has started up, and `after` while the links that CRIU makes to
        unlinked files still exist, and it still holds the processes. Without `pages`, their private
        memory is only listed.
        """
        options = {"pid": LEADER, "leave_running": True, "link_remap": True, "ghost_limit": GHOST_LIMIT}
        options["ext_unix_sk"] = True
        self._call("DUMP", images, options, {"pre-dump": before, "post-dump": after}, {}, pages=pages)

    def restore(
        self,
        images: Path,
        pids: Iterable[int],
        streams: Mapping[str, int],
        owner: Caller,
        approve: Callable[[list[int]], None] = lambda _: None,
        last: Callable[[], None] = lambda: None,
    ) -> None:
        """`pids` are those of the image's threads. They come back in the owner's cgroups.

        `approve` gets the processes once they hold their files, and are still root's. If it raises, they
        end before their owner could have reached them. `last` runs just before CRIU lets them go.
        """

        def confine() -> None:
            """Once CRIU has loaded its libraries and probed the kernel's devices."""
            for pid in self._own():
                cgroups.join(pid, owner.cgroups)
            if not owner.is_root:
                self._namespaces.forbid_links()

        def restored() -> None:
            approve(back := self._restored())
            fill(back)
            self._namespaces.after_restore()

        self._namespaces.before_restore(pids)
        options = {"inherit_fd": [{"key": key, "fd": fd} for key, fd in streams.items()]}
        notices = {"pre-restore": confine, "post-restore": restored, "pre-resume": last}
        with refill.withholding(self._tools, images) as fill:
            self._call("RESTORE", images, options, notices, streams)

    def rehearse(self, images: Path, pids: Iterable[int], streams: Mapping[str, int], owner: Caller) -> None:
        """Restores all, and kills the processes where CRIU has nothing left to do but let them go."""
        came_back = False

        def strike() -> None:
            nonlocal came_back
            came_back = True
            self.kill_restored()

        try:
            self.restore(images, pids, streams, owner, last=strike)
        except StepError:
            if not came_back:
                raise

    def kill_restored(self) -> None:
        processes.send_signal(self._restored(), signal.SIGKILL)

    def _own(self) -> list[int]:
        """CRIU itself, once it has started."""
        return processes.children(self._process.pid) if self._process else []

    def _restored(self) -> list[int]:
        return [
            pid for parent in (*self._own(), self._namespaces.init) for pid in processes.descendants(parent)
        ]

    def _call(
        self,
        kind: str,
        images: Path,
        options: Mapping[str, object],
        notices: Mapping[str, Callable[[], None]],
        inherited: Mapping[str, int],
        pages: bool = True,
    ) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, self.log.open("wb") as log, ExitStack() as stack:
            passed = [theirs.fileno(), *inherited.values()]

            def pass_on(path: Path, mode: int = os.O_RDONLY) -> int:
                """By descriptor, since the job's mounts may hide its path."""
                passed.append(fd := stack.enter_context(closing(os.open(path, mode))))
                return fd

            folder, plugins = pass_on(images), f"/proc/self/fd/{pass_on(self._tools / 'plugins')}"
            env = {**os.environ, "CRIU_LIBS_DIR": plugins}
            init = self._namespaces.init
            enter = ["nsenter", f"--target={init}", "--pid", "--mount", "--root", "--"]
            if not self._namespaces.has_nodes_files:
                # CRIU starts among the node's files, and its plugin takes it into the job's.
                enter = ["nsenter", f"--target={init}", "--pid", "--", "unshare", "--mount-proc", "--"]
                places = (Path(f"/proc/{init}/ns/mnt"), self._namespaces.root)
                env["RANKSNAP_ENTER"] = " ".join(str(pass_on(place)) for place in places)
            if self._namespaces.chooser:
                uid, gid, groups = self._namespaces.chooser
                env["RANKSNAP_AS_USER"] = " ".join(map(str, (folder, uid, gid, *groups)))
            if not pages:
                env["RANKSNAP_NO_PAGES"] = str(pass_on(Path(os.devnull), os.O_WRONLY))
            if not (self._namespaces.has_nodes_files and pages and _may_read_limits()):
                env["LD_PRELOAD"] = f"{plugins}/{_KEEPER_PLUGIN}"
            program = [str(self._tools / "bin/criu"), "--no-default-config", "swrk", str(theirs.fileno())]
            self._process = process = subprocess.Popen(
                [*enter, *program],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=passed,
                env=env,
                start_new_session=True,
            )
        settings = {
            "images_dir_fd": -1,
            "images_dir": f"/proc/self/fd/{folder}",
            "log_to_stderr": True,
            "notify_scripts": True,
            "manage_cgroups_mode": "IGNORE",
            "network_lock": "SKIP",
            "file_locks": True,
            "tcp_established": True,
        }
        try:
            with ours:
                response = self._converse(
                    ours, self._request(type=kind, opts={**settings, **options}), notices
                )
        finally:
            process.wait()
        if not (response and response.success):
            cause = (
                self._cause() or (response and response.cr_errmsg) or f"it exited with {process.returncode}"
            )
            raise StepError(f"criu {kind.lower()} failed: {cause}{self._see_log}")

    def _converse(self, sock: socket.socket, request: Any, notices: Mapping[str, Callable[[], None]]) -> Any:
        with suppress(ConnectionError):
            sock.send(request.SerializeToString())
            while data := sock.recv(1 << 16):
                response = self._response.FromString(data)
                if not response.HasField("notify"):
                    return response
                if action := notices.get(response.notify.script):
                    action()  # if it raises, the socket closes, which CRIU takes as a failure
                sock.send(self._request(type="NOTIFY", notify_success=True).SerializeToString())
        return None

    def _cause(self) -> str:
        errors = _ERROR.findall(self.log.read_text(errors="replace"))
        return "; ".join([error for error in errors if not any(words in error for words in _HARMLESS)][:3])


def _may_read_limits() -> bool:
    return bool(int(processes.read_status(os.getpid())["CapEff"], 16) >> _CAP_SYS_RESOURCE & 1)
