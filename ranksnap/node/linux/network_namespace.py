"""Takes a keeper, or one of the agent's threads, into the network namespace of a job that has its own."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ranksnap.node.linux import syscalls
from ranksnap.node.linux.caller import Caller, opened_part
from ranksnap.node.linux.syscalls import closing

_OWN = "/proc/thread-self/ns/net"
_NODES = os.stat(_OWN)


def move_in(caller: Caller | None) -> None:
    """For good, in a process with one thread. It takes the caller's hostname too."""
    if caller and caller.network:
        with opened_part(caller, "ns/net") as network, opened_part(caller, "ns/uts") as names:
            syscalls.setns(network, syscalls.CLONE_NEWNET)
            syscalls.setns(names, syscalls.CLONE_NEWUTS)


@contextmanager
def entered(caller: Caller | None) -> Iterator[None]:
    """As `move_in`, for this thread and for the length of the block."""
    with ExitStack() as stack:
        if caller and caller.network:
            for name, kind in (("net", syscalls.CLONE_NEWNET), ("uts", syscalls.CLONE_NEWUTS)):
                with opened_part(caller, f"ns/{name}") as theirs:
                    stack.enter_context(_visiting(theirs, name, kind))
        yield


@contextmanager
def beside(pid: int | None) -> Iterator[None]:
    """This thread is in the network namespace of a job's process meanwhile. None means the node's."""
    with ExitStack() as stack:
        if pid:
            with closing(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)) as theirs:
                stack.enter_context(_visiting(theirs, "net", syscalls.CLONE_NEWNET))
        yield


@contextmanager
def _visiting(namespace: int, name: str, kind: int) -> Iterator[None]:
    with closing(os.open(f"/proc/thread-self/ns/{name}", os.O_RDONLY)) as home:
        syscalls.setns(namespace, kind)
        try:
            yield
        finally:
            syscalls.setns(home, kind)


def is_nodes() -> bool:
    return os.path.samestat(os.stat(_OWN), _NODES)


@contextmanager
def sysfs() -> Iterator[Path]:
    """One that lists the links and RDMA devices of this thread's namespace. /sys lists the node's."""
    with closing(syscalls.mount_nowhere("sysfs")) as top:
        yield Path(f"/proc/self/fd/{top}")
