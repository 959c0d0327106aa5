"""`jobs/forked.py` in namespaces of its own, saved and restored as a keeper does it, but with no lab."""

import os
import signal
import socket
import sys
from contextlib import ExitStack, closing

from ranksnap.node.criu import snapshot
from ranksnap.node.criu.criu import Criu
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.linux import processes, syscalls
from ranksnap.node.linux.caller import identify
from ranksnap.node.sandbox import shm
from ranksnap.node.sandbox.namespaces import Namespaces
from ranksnap.node.state.image import Image
from tests.cluster import wait_until
from tests.exchange import JOBS


class Forked(ExitStack):
    def __init__(self, tools, folder):
        super().__init__()
        self.tools, self.folder = tools, folder

    def _enter(self):
        ours, _ = map(self.enter_context, socket.socketpair())
        self._caller, self._pipe = (
            identify(ours),
            [self.enter_context(syscalls.closing(fd)) for fd in os.pipe()],
        )
        self.exits = []
        self.namespaces = self.enter_context(closing(Namespaces(self._caller, self.exits.append)))
        self._criu = Criu(self.tools, self.namespaces, self.folder / "criu.log")

    def start(self, mib, workers):
        self._enter()
        shm.furnish(self.namespaces.root, self.tools)
        argv = [shm.LEADER, "-s", "--", sys.executable, JOBS / "forked.py", self.folder, mib, workers]
        self.namespaces.start(self._caller, list(map(str, argv)), {}, "/", [self._pipe[1]] * 3)
        wait_until(lambda: (self.folder / "ready").exists() or self.exits)
        assert not self.exits, self._said()
        processes.stop_descendants(self.namespaces.init, "n1", 30, lambda pids: None)
        return self

    def ranks(self):
        found = (processes.describe(pid, "n1") for pid in processes.descendants(self.namespaces.init))
        return list(filter(None, found))

    def kib(self):
        """Of private memory, where a page that several have counts once."""
        return sum(int(processes.read_fields(r.pid, "smaps_rollup")["Pss_Anon"][:-3]) for r in self.ranks())

    def dump(self, name, pooled, meanwhile=lambda: None):
        (image := Image(self.folder / name)).create()
        self.callback(image.remove)
        if pooled:
            image.pool.offer()
            assert not snapshot.obstacle(self.ranks(), image.pool)

        def copy():
            ranks = self.ranks()
            meanwhile()
            if pooled:
                snapshot.take(CriuFolder(self.tools, image.criu), ranks, image.pool)

        self._criu.dump(image.criu, lambda: None, copy, pages=not pooled)
        return image

    def save(self):
        """Returns a whole image."""
        (image := self.dump("saved", pooled=True)).pool.empty()
        shm.save(self.namespaces.root, image.shm)
        self._threads = [
            processes.inner_pid(processes.read_status(tid))
            for pid in processes.descendants(self.namespaces.init)
            for tid in processes.threads(pid)
        ]
        self._stream = f"pipe:[{os.fstat(self._pipe[0]).st_ino}]"
        return image

    def make_way(self, image):
        self.namespaces.close()
        self._enter()
        shm.load(self.namespaces.root, image.shm)

    def restore(self, image, approve=lambda pids: None):
        self._criu.restore(image.criu, self._threads, {self._stream: self._pipe[1]}, self._caller, approve)

    def finish(self):
        (self.folder / "go").touch()
        processes.send_signal((rank.pid for rank in self.ranks()), signal.SIGCONT)
        assert wait_until(lambda: self.exits) == [0], self._said()

    def _said(self):
        os.set_blocking(self._pipe[0], False)
        return os.read(self._pipe[0], 1 << 16).decode()
