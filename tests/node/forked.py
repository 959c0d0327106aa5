"""`jobs/forked.py` in namespaces of its own, dumped as a keeper does it, but with no lab."""

import os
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
        self.tools, self.folder, self.exits = tools, folder, []

    def start(self, mib, workers):
        ours, _ = map(self.enter_context, socket.socketpair())
        caller, pipe = identify(ours), [self.enter_context(syscalls.closing(fd)) for fd in os.pipe()]
        self.namespaces = self.enter_context(closing(Namespaces(caller, self.exits.append)))
        shm.furnish(self.namespaces.root, self.tools)
        argv = [shm.LEADER, "-s", "--", sys.executable, JOBS / "forked.py", self.folder, mib, workers]
        self.namespaces.start(caller, list(map(str, argv)), {}, "/", [*pipe, pipe[1]])
        wait_until(lambda: (self.folder / "ready").exists() or self.exits)
        assert not self.exits, os.read(pipe[0], 1 << 16).decode()
        processes.stop_descendants(self.namespaces.init, "n1", 30, [])
        return self

    def ranks(self):
        found = (processes.describe(pid, "n1") for pid in processes.descendants(self.namespaces.init))
        return list(filter(None, found))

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

        criu = Criu(self.tools, self.namespaces, self.folder / "criu.log")
        criu.dump(image.criu, lambda: None, copy, pages=not pooled)
        return image
