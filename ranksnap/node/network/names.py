"""A node's own names, and the /etc/hosts that keeps them for a job that has left it."""

import os
import re
import socket
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from ipaddress import ip_address
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.model.whereabouts import HostNames
from ranksnap.node.job_files.root import JobRoot
from ranksnap.node.linux import syscalls

_HOSTS = "/etc/hosts"
_MOST_BYTES = 16 << 20
_MOST_OF_POD = 64 << 10
"""Its user writes the file, and the names go into the manifest."""
_PATIENCE_SECONDS = 1.0
_NAME = re.compile(r"(?!localhost\b|ip6-)[\w.-]{1,253}", re.ASCII)


def own(addresses: Collection[str]) -> tuple[HostNames, ...]:
    """The hostname as it resolves here, and all that /etc/hosts has for these addresses."""
    lookup, answer = _looked_up(socket.gethostname())
    lookup.join(_PATIENCE_SECONDS)
    listed = _parsed(Path(_HOSTS).read_bytes()) if os.path.exists(_HOSTS) else ()
    return _own_lines((*listed, *answer), addresses)


def of_pod(root: JobRoot, addresses: Collection[str]) -> tuple[HostNames, ...]:
    """What its own /etc/hosts has for them, with the short forms that a cluster's search list completes.

    DNS would give a new pod's real address, which may be the one that the job knows another pod by.
    """
    hosts = b""
    with suppress(OSError), root.find(root.resolve(_HOSTS)) as found, root.reading(found) as fd:
        hosts = os.read(fd, _MOST_OF_POD)
    lines = [(ip, [form for name in names for form in _forms(name)]) for ip, names in _parsed(hosts)]
    return _own_lines(lines, addresses)


def _forms(name: str) -> list[str]:
    """A pod's full name is HOST.SUBDOMAIN.NAMESPACE.svc.DOMAIN."""
    labels = name.split(".")
    return [name, *(".".join(labels[:count]) for count in (2, 3, 4) if labels[3:4] == ["svc"])]


def _own_lines(lines: Iterable[tuple[str, list[str]]], addresses: Collection[str]) -> tuple[HostNames, ...]:
    hostname, found = socket.gethostname(), dict[str, dict[str, None]]()
    for ip, names in lines:
        if ip in addresses or (ip_address(ip).is_loopback and hostname in names):
            found.setdefault(ip, {}).update(dict.fromkeys(filter(_NAME.fullmatch, names)))
    return tuple(HostNames(ip=ip, names=tuple(names)) for ip, names in found.items() if names)


@cache
def _looked_up(hostname: str) -> tuple[threading.Thread, list[tuple[str, list[str]]]]:
    """Once, and on a thread, since a name server that is away must not hold a checkpoint up."""
    answer: list[tuple[str, list[str]]] = []

    def look_up() -> None:
        with suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM, flags=socket.AI_CANONNAME)
            answer.extend([(str(each[4][0]), [found[0][3], hostname]) for each in found])

    (thread := threading.Thread(target=look_up, daemon=True)).start()
    return thread, answer


def _parsed(hosts: bytes) -> Iterator[tuple[str, list[str]]]:
    for line in hosts.decode("latin-1").split("\n"):
        with suppress(ValueError):
            ip, *names = line.partition("#")[0].split()
            yield str(ip_address(ip)), names


def merged(pinned: Iterable[HostNames], hosts: bytes) -> bytes:
    """A look-up gives every line's address, so a pinned name is taken out of the other lines."""
    first = [(str(ip_address(line.ip)), list(filter(_NAME.fullmatch, line.names))) for line in pinned]
    taken = {name.lower() for _, names in first for name in names}
    rest = [(ip, [name for name in names if name.lower() not in taken]) for ip, names in _parsed(hosts)]
    return "".join(f"{ip} {' '.join(names)}\n" for ip, names in first + rest if names).encode("latin-1")


def pin(root: JobRoot, init: int, pinned: Iterable[HostNames], copy: Path) -> None:
    """Covers the job's /etc/hosts with `copy`, among the mounts of its `init`. It may have none."""
    with ExitStack() as stack:
        try:
            target = stack.enter_context(root.find(root.resolve(_HOSTS)))
            with root.reading(target) as fd:
                hosts = os.read(fd, _MOST_BYTES)
        except (FileNotFoundError, PermissionError):
            return
        try:
            copy.write_bytes(merged(pinned, hosts))
            copy.chmod(0o644)
            cover = stack.enter_context(syscalls.closing(syscalls.copy_of_mount(str(copy))))
            mounts = stack.enter_context(syscalls.closing(os.open(f"/proc/{init}/ns/mnt", os.O_RDONLY)))
            with ThreadPoolExecutor(1) as doomed:  # its thread stays among the job's mounts
                doomed.submit(syscalls.mount_within, mounts, cover, target.fd).result()
        except OSError as error:
            raise StepError(f"cannot give the job its own {_HOSTS}: {error.strerror}") from None
