"""Sets one node's part of a replica apart, in the order in which a restore calls it."""

import fcntl
import json
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import Refused
from ranksnap.model.host import OpenFile
from ranksnap.model.names import short
from ranksnap.model.replica import Apart, apart_for, from_hex, in_hex
from ranksnap.model.wording import first_few
from ranksnap.node.criu.folder import CriuFolder
from ranksnap.node.job_files import archive, temporary
from ranksnap.node.job_files.archive import Archive, Carried, SavedFiles
from ranksnap.node.job_files.check import SOCKETS
from ranksnap.node.job_files.description import bare, shown
from ranksnap.node.job_files.root import is_within
from ranksnap.node.job_files.temporary import WRITING
from ranksnap.node.keeper.replica import sockets
from ranksnap.node.keeper.replica.copies import Copies, Fill
from ranksnap.node.keeper.replica.mounter import Mounter
from ranksnap.node.keeper.replica.temporary_folder import TemporaryFolder
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux import mounts
from ranksnap.node.ranks.control import Channel
from ranksnap.node.sandbox import shm
from ranksnap.node.state.image import Image, SavedJob

_MOST_NAMED = 5
_GHOST = 1  # in CRIU's images
_ROOM_FOR_CRIU = 32
"""It adds to a removed file's name."""
_SHARE = "Let the job's user make files in its folder, or have the replica use the same one with --share."


class Separation:
    def __init__(self, job: Workload, attempt: Attempt, keeper: str, saved: SavedJob, apart: Apart) -> None:
        self._job = job
        self._root = job.files()
        self._image = Image.of(attempt)
        self._saved = saved
        self._label = f"{short(attempt.job)}.{keeper[:8]}"
        self._is_new = attempt.replica is not None
        self._earlier = saved.footprint.replica
        """Unless the replica is new, this is itself. Or else its original may be a replica too."""
        self.apart = apart
        self._shared = [self._root.resolve(path) for path in apart.replica.shared]
        self._pods_files = job.own_files()
        self._copies = Copies(self._root)
        self._folders: list[TemporaryFolder] = []
        self._included: dict[str, int] = {}
        self._from_archive: list[Carried] = []
        self.released = False
        self.warnings: list[str] = []
        job.afterwards.callback(self._leave)

    @classmethod
    def of(cls, job: Workload, attempt: Attempt, keeper: str, saved: SavedJob) -> "Separation | None":
        apart = apart_for(attempt.replica, attempt.job, attempt.operation, saved.footprint.replica)
        return cls(job, attempt, keeper, saved, apart) if apart else None

    @property
    def apart(self) -> Apart:
        assert self._job.apart
        return self._job.apart

    @apart.setter
    def apart(self, apart: Apart) -> None:
        self._job.apart = apart

    def own_temporary_folders(self, saved: SavedFiles | None) -> SavedFiles | None:
        """Returns the temporary files that are now to be put back."""
        self._included = dict(self._tops_of_included())
        if not saved:
            return None
        windows = from_hex(self._earlier.windows if self._earlier else ())
        files = [entry.file for entry in saved.carried]
        with Mounter(self._job.namespaces.init) as mounter:
            for path in sorted(set(from_hex(saved.folders)) - set(windows)):
                if not (self.is_own(path) or is_within(path, self._shared)):
                    with _explained(path):
                        self._own_folder(mounter, path, files, saved)
        for folder in self._folders:
            used = folder.windows & {_top(folder.path, file.name) for file in files}
            windows += {os.path.join(folder.path, name) for name in used} - {*from_hex(saved.folders)}
        self.apart = self.apart.replace(windows=in_hex(windows))
        return saved.replace(carried=tuple(filter(None, map(self._to_put_back, saved.carried))))

    def _own_folder(self, mounter: Mounter, path: str, files: list[OpenFile], saved: SavedFiles) -> None:
        if itself := next((file for file in files if file.name == path), None):
            with self._copies.folder(path, stat.S_IMODE(itself.mode or 0o700)):
                pass
        try:
            self._folders.append(folder := TemporaryFolder(self._root, path, self._label))
        except (FileNotFoundError, PermissionError):
            return  # so the job can make nothing there either

        def names(paths: Iterable[str]) -> set[str]:
            return {_top(path, each) for each in paths}

        brought = (file.name for file in files if file.carried == "made" or not _is_folder(file))
        own = names(each for each in (*brought, *self._included) if os.path.dirname(each) == path)
        points = (mount.point for mount in mounts.table(self._job.namespaces.init))
        held = (file.name for file in (*files, *saved.needed))
        needed = names((*held, *points, *self._shared, *self._included, str(self._job.tools.resolve())))
        folder.mount(mounter, own - names(self._shared), needed, saved.at or 0)
        if folder.left_out:
            self.warnings.append(
                f"the replica does not see the {folder.left_out:,} oldest entries of {path}."
            )

    def _to_put_back(self, entry: Carried) -> Carried | None:
        """In a window the files are the original's, which must not be rolled back."""
        file = entry.file
        if self.is_own(file.name) or (file.carried == "made" and not self._is_new):
            return entry
        if self._is_new and (file.role in SOCKETS or stat.S_ISSOCK(file.mode or 0)):
            return None
        if self._is_new and self._needs_copy(file):
            self._from_archive.append(entry)
            return None
        with suppress(OSError), self._root.find(file.name) as found:
            if file.role == "closed" and found.identity != file.identity and not _is_folder(file):
                return None
        return entry.replace(file=file.replace(carried="used"))

    def watch_windows(self) -> None:
        """They are mounts, whose files would not count as temporary."""
        temporary.watch(self._root, self._job.namespaces.creations, from_hex(self.apart.windows), late=False)

    def own_copies(self, needed: Iterable[OpenFile], saved: Archive) -> None:
        """Once the node's files have been checked, and the temporary ones put back."""
        inherited = from_hex(self._earlier.copies if self._earlier else ())
        made: dict[str, str] = {}
        for path, mode in self._included.items():
            if not (self.is_own(path) or is_within(path, self._shared)) and (
                self._is_new or path in inherited
            ):
                if inner := next((each for each in self._shared if is_within(each, [path])), None):
                    raise Refused(f"--share {inner} lies in {path}, which is included. Share all of that.")
                self._copy(made, path, mode | stat.S_IWUSR)
        if self._is_new:
            for entry in self._from_archive:
                fill = partial(saved.extract, self._root, entry) if _is_regular(entry.file) else None
                self._copy(made, entry.file.name, entry.file.mode or 0, fill)
            for file in filter(self._needs_copy, needed):
                self._copy_from_node(made, file)
        with Mounter(self._job.namespaces.init) as mounter:
            for path in inherited:
                if path not in made:
                    self._inherit(made, path)
            for path, copy in made.items():
                with _explained(path):
                    self._copies.mount(mounter, copy, path)
        own = [path for path, copy in made.items() if copy == self.apart.copy_of(path)]
        self.apart = self.apart.replace(copies=in_hex(own))
        if own and self._is_new:
            names = first_few([shown(self.apart.copy_of(path)) for path in own], _MOST_NAMED)
            self.warnings.append(f"the replica writes its own copies of the original's files: {names}.")

    def _copy(self, made: dict[str, str], path: str, mode: int, fill: Fill | None = None) -> None:
        with _explained(path):
            self._copies.make(copy := self.apart.copy_of(path), mode, fill)
        made[path] = copy

    def _copy_from_node(self, made: dict[str, str], file: OpenFile) -> None:
        """A log is copied as far as it had come. What is written in place can only be had as it is now."""
        with _explained(file.name), self._root.find(self._real(file.name)) as found:
            if stat.S_ISFIFO(found.stat.st_mode):
                self._copy(made, file.name, found.stat.st_mode)
                return
            size = file.size if file.role == "written" else found.stat.st_size
            with self._root.reading(found) as source:
                fill = partial(archive.copy_start, self._root, source, size)
                self._copy(made, file.name, found.stat.st_mode, fill)
            if file.role == "updated" and os.fstat(found.fd).st_mtime_ns != file.modified:
                self.warnings.append(
                    f"{file.path}, which the job writes in place, has changed since the checkpoint. The "
                    "replica's copy has those later contents. To have the saved ones, use --include."
                )

    def _inherit(self, made: dict[str, str], path: str) -> None:
        """The saved job had a copy there, which it did not hold, or which it still has."""
        with suppress(FileNotFoundError), self._root.find(copy := self._real(path)) as found:
            if not self._is_new or is_within(path, self._shared):
                made[path] = copy
            elif stat.S_ISREG(found.stat.st_mode):
                self._copy_from_node(made, bare(path, {"read"}))
            elif stat.S_ISDIR(found.stat.st_mode):
                raise Refused(
                    f"the saved job is a replica with its own {shown(path)}, which this checkpoint lacks. "
                    "Take one with --include of that folder."
                )

    def _real(self, path: str) -> str:
        return self._earlier.behind(path) if self._earlier else path

    def left_as_they_are(self) -> list[str]:
        """What is included and shared must not be rolled back under the original."""
        shared = (path for path in self._included if is_within(path, self._shared))
        return [path for path in shared if self._root.exists(path)]

    def edit(self, images: CriuFolder) -> None:
        """The caller writes `images.files` back. The job's /dev/shm must be in place."""
        if not self._is_new:
            return
        earlier, apart = self._earlier, self.apart
        known = {earlier.socket_for(path): path for path in from_hex(earlier.sockets)} if earlier else {}
        bound = sockets.rename_paths(images, self._root, apart, known, self.is_own)
        self.apart = apart.replace(sockets=in_hex(bound))
        if bound:
            names = first_few([shown(apart.socket_for(path)) for path in dict.fromkeys(bound)], _MOST_NAMED)
            self.warnings.append(f"the replica has its own Unix sockets beside the original's: {names}.")
        if not self._saved.footprint.own_network:
            sockets.rename_abstract(images, apart)
        # CRIU gives a removed file its old name for a moment, which replicas that start together would share.
        removed = {remap.orig_id for remap in images.remaps() if remap.remap_type == _GHOST}
        for file in images.of_kind("reg"):
            is_text = isinstance(file.name, str)
            if file.id in removed and stat.S_ISREG(file.mode) and is_text and not self.is_own(file.name):
                file.name = apart.copy_of(file.name, spare=_ROOM_FOR_CRIU)

    def announce(self) -> None:
        """For `ranksnap.hooks` and `native/abstract`, once the job's /dev/shm is back."""
        if not self._is_new:
            return
        channel = Channel(shm.seen_from(self._job.namespaces.root, shm.CONTROL), "replica")
        old, source = self._saved.launch.env, self.apart.replica.source
        changed = {name: value for name, value in self._job.launch.env.items() if old.get(name) != value}
        facts = {"name": short(self.apart.name), "of": short(source.job), "checkpoint": source.checkpoint}
        variables = {_text(name): _text(value) for name, value in changed.items()}
        channel.write("json", json.dumps(facts | {"tag": self.apart.tag, "variables": variables}).encode())
        if not self._saved.footprint.own_network:
            channel.write("ending", sockets.ending(self.apart))

    def report(self, ports: Mapping[str, int] = {}) -> tuple[str, ...]:
        """The warnings. A `run` that waits sees no operation, so they go to the job's standard error too."""
        asked = self.apart.replica.ports.values()
        moved = [f"{old} is {new}" for old, new in ports.items() if old.partition("/")[0] != str(new)]
        if moved and not set(ports.values()) <= set(asked):
            self.warnings.append(f"the replica has other ports: {first_few(moved, _MOST_NAMED)}.")
        for warning in self.warnings if self._job.caller.pid else ():
            self._job.streams.tell(warning)
        return tuple(f"on {self._job.node}, {warning}" for warning in self.warnings)

    def own_sockets(self) -> None:
        """After CRIU has bound them, and before the job goes on."""
        paths = [
            path for path in from_hex(self.apart.sockets) if self._root.exists(self.apart.socket_for(path))
        ]
        if paths:
            with Mounter(self._job.namespaces.init) as mounter:
                for path in paths:
                    with _explained(path):
                        self._copies.mount(mounter, self.apart.socket_for(path), path)

    def is_own(self, path: str) -> bool:
        """Whether no other job can find anything at that path."""
        if is_within(path, [str(shm.FOLDER), *from_hex(self.apart.copies)]):
            return True
        if self._pods_files and self._pods_files.brings(path):
            return True
        innermost = next((folder for folder in reversed(self._folders) if _top(folder.path, path)), None)
        if innermost and _top(innermost.path, path) not in innermost.windows:
            return True
        with suppress(OSError), self._root.nearest(path)[1] as found:
            return temporary.is_private(self._root, found)
        return False

    def _needs_copy(self, file: OpenFile) -> bool:
        is_locked = file.name in self._locked
        if not (is_locked or file.role in WRITING or (_is_pipe(file) and file.use != "folder")):
            return False
        if self.is_own(file.name) or is_within(file.name, self._included):
            return False
        is_shared = is_within(file.name, self._shared)
        if is_locked and (is_shared or _is_folder(file)):
            remedy = "Leave it out of --share." if is_shared else "Have the job lock a file instead."
            raise Refused(f"the job has an exclusive lock on {file.path}, which two cannot hold. {remedy}")
        return not is_shared

    @cached_property
    def _locked(self) -> set[str]:
        """CRIU would wait for as long as the original holds such a lock."""
        if self._saved.footprint.files_only:
            return set()
        images = CriuFolder(self._job.tools, self._image.criu)
        locks = images.read("filelocks.img", "file_lock_entry")
        places = {(lock.pid, lock.fd) for lock in locks if lock.type == fcntl.F_WRLCK}
        held = {id for id, holders in images.holders.items() if any(h[:2] in places for h in holders)}
        return {os.fsdecode(file.name) for file in images.of_kind("reg") if file.id in held}

    def _tops_of_included(self) -> Iterator[tuple[str, int]]:
        """Each with its mode. The original may since have made a folder that was not there yet."""
        tops: list[str] = []
        if self._image.included.exists():
            with tarfile.open(self._image.included, "r:") as members:
                for member in members:
                    if not is_within(path := f"/{member.name}", tops) and not member.issym():
                        tops.append(path)
                        yield path, member.mode | (stat.S_IFDIR if member.isdir() else stat.S_IFREG)
        for path in self._saved.launch.includes:
            with suppress(OSError), self._root.find(path) as found:
                if not is_within(path, tops) and stat.S_ISDIR(found.stat.st_mode):
                    yield path, found.stat.st_mode

    def _leave(self) -> None:
        """A stopped replica's temporary files are in its checkpoint. Its copies are its results, and stay."""
        for folder in reversed(self._folders):
            folder.leave(keep_files=self.released and self._job.departure[0] != "stopped")
        if not self.released:
            self._copies.undo.close()


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"the replica cannot have its own {shown(path)}: {error.strerror}. {_SHARE}") from None


def _top(folder: str, path: str) -> str:
    """The first name on the way from the folder to the path. Empty if the path is not inside it."""
    return path[len(folder) + 1 :].partition("/")[0] if path.startswith(f"{folder}/") else ""


def _is_folder(file: OpenFile) -> bool:
    return stat.S_ISDIR(file.mode or 0)


def _is_pipe(file: OpenFile) -> bool:
    return stat.S_ISFIFO(file.mode or 0)


def _is_regular(file: OpenFile) -> bool:
    return stat.S_ISREG(file.mode or 0)


def _text(latin: str) -> str:
    return os.fsdecode(latin.encode("latin-1"))
