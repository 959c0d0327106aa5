"""One pass over a job's files: which travel, which a target must have, and whether that can be."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence

from ranksnap.model.host import OpenFile, Role
from ranksnap.node.job_files.check import ACCESS, SOCKETS
from ranksnap.node.job_files.description import bare, describe, shown
from ranksnap.node.job_files.held import Held
from ranksnap.node.job_files.root import Found, JobRoot, is_within
from ranksnap.node.job_files.temporary import Temporary

_MOST_FILES = 200_000
_MOST_NAMED = 3
_MOST_LISTED = 500


class Survey:
    def __init__(
        self,
        root: JobRoot,
        temporary: Temporary,
        included: Sequence[str],
        limit_mib: int,
        keep: Callable[[OpenFile, Found], object] = lambda *_: None,
        brought: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`keep` gets each file that travels, for as long as they are within the limit.

        `brought` says whether a target will have a file in any case, and so need not be asked for it.
        """
        self._brought = brought
        self._root = root
        self._temporary = temporary
        self._included = included
        self._limit = limit_mib << 20
        self._keep = keep
        self._counted: set[str | None] = set()
        self.bytes = 0
        self.carried: dict[str, OpenFile] = {}
        self.needed: list[OpenFile] = []
        self.missing: list[str] = []
        self._denied: list[str] = []
        self._linked: list[str] = []

    def take_made(self) -> None:
        for path in self._temporary.record:
            self._carry(path, {"closed"})

    def take_held(self, held: Held) -> None:
        for path, roles in held.items():
            if not is_within(path, self._included) and not self._carry(path, roles):
                self._need(path, roles)
        for folder in self._temporary.above(list(self.carried)):
            if folder not in self.carried:
                self._carry(folder, {"closed"})

    def problems(self, node: str) -> Iterator[str]:
        for path in self._denied:
            yield (
                f"the job holds {path} on {node}, which its user may not open by that name, as a restore "
                "must. Close the file, or give the user the right."
            )
        for path in self._linked:
            yield (
                f"the job has bound a socket to {path} on {node}, through a symbolic link, and a restore "
                "follows links only for root. Give the program the folder's own path."
            )
        if self.bytes > self._limit:
            largest = sorted(self.carried.values(), key=lambda file: -_stored(file))[:_MOST_NAMED]
            named = ", ".join(f"{file.path} ({_mib(_stored(file))})" for file in largest if file.size)
            yield (
                f"the job has {_mib(self.bytes)} of temporary files on {node}, over the limit of "
                f"{_mib(self._limit)}. The largest: {named}. Keep them outside temporary folders, name them "
                "with --include, or raise RANKSNAP_TEMPORARY_MIB for the server."
            )
        elif len(self.carried) > _MOST_FILES:
            yield (
                f"the job has {len(self.carried):,} temporary files on {node}, over the limit of "
                f"{_MOST_FILES:,}. Keep them outside temporary folders, or name their folder with --include."
            )

    def _carry(self, path: str, roles: set[Role]) -> bool:
        if not (seen := self._temporary.look(path, roles)):
            return False
        file, found = seen
        with found:
            self.carried[path] = file
            if file.identity not in self._counted:
                self._counted.add(file.identity)
                self.bytes += _stored(file)
            if self.bytes <= self._limit:
                self._keep(file, found)
        return True

    def _need(self, path: str, roles: set[Role]) -> None:
        root, brought = self._root, "peer" not in roles and self._brought(path)
        try:
            with root.find(path) as found:
                if stat.S_ISCHR(found.stat.st_mode) or stat.S_ISBLK(found.stat.st_mode):
                    return
                file = bare(path, roles) if brought else describe(root, path, roles, found)
                allowed = root.permits(found, ACCESS.get(file.role, os.F_OK))
        except PermissionError:
            file, allowed = bare(path, roles & {*SOCKETS, "peer"} or {"folder"}), False
        except OSError as error:
            if not roles <= {*SOCKETS, "peer"}:
                self.missing.append(shown(path))
                return
            if error.errno == errno.ELOOP:
                self._linked += [shown(path)] if root.owner.uid or root.owner.container else []
                return
            file, allowed = bare(path, {"named"}), True
        if not brought:
            self.needed.append(file)
        if not allowed and root.owner.uid:
            self._denied.append(file.path)


def listed(needed: Iterable[OpenFile], carried: Iterable[OpenFile]) -> tuple[OpenFile, ...]:
    """For the manifest. A job may have very many temporary files, and a restore looks at the rest itself."""

    def importance(file: OpenFile) -> tuple[bool, int]:
        return file.role == "closed" and _stored(file) < 1 << 20, file.path.count("/")

    files = sorted(carried, key=importance)
    working = sorted((file for file in files if file.working), key=lambda file: len(file.path))[:1]
    return (*needed, *dict.fromkeys(working + files[:_MOST_LISTED]))


def _stored(file: OpenFile) -> int:
    return file.size - file.holes


def _mib(size: int) -> str:
    return f"{-(-size // (1 << 20)):,} MiB"
