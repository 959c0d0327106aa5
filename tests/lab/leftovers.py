"""Remembers processes and their descendants, to see later which of them still run."""

from contextlib import suppress

import psutil


class Leftovers:
    def __init__(self, pids):
        self._processes = []
        self.add(pids)

    def add(self, pids):
        for process in map(psutil.Process, pids):
            self._processes += [process, *process.children(recursive=True)]

    def names(self):
        running = []
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    running.append(process.name())
        return running
