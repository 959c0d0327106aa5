"""Cgroups that tests make."""

import errno
import os

from tests.cluster import wait_until


def remove(group):
    """With those below it. A process that exits leaves the cgroup's lists before it leaves the cgroup."""
    for folder, _, _ in os.walk(group, topdown=False):
        wait_until(lambda folder=folder: _removed(folder), f"the processes of {folder} to end")


def _removed(folder):
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True
