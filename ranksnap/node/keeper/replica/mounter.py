"""Changes a job's mounts from its keeper, which is not among them."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from ranksnap.node.job_files.root import Found
from ranksnap.node.linux import syscalls


class Mounter(ExitStack):
    def __init__(self, init: int) -> None:
        super().__init__()
        mounts = self.enter_context(syscalls.closing(os.open(f"/proc/{init}/ns/mnt", os.O_RDONLY)))
        self._doomed = self.enter_context(ThreadPoolExecutor(1))  # its thread stays among the job's mounts
        self._doomed.submit(syscalls.enter_mounts, mounts).result()

    def show(self, source: Found, place: Found) -> None:
        """From now on the job finds `source`, and the mounts below it, at `place`."""
        self._doomed.submit(syscalls.bind, source.fd, place.fd).result()
