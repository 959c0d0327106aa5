"""What a job's start, a checkpoint and a restore do about its files."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import Refused, StepError
from ranksnap.model.host import Footprint, OpenFile
from ranksnap.node.criu.images import CriuImages
from ranksnap.node.job_files import digests, held, of_replicas, temporary
from ranksnap.node.job_files.archive import Archive, Carried, SavedFiles
from ranksnap.node.job_files.check import FileCheck
from ranksnap.node.job_files.put_back import PutBack
from ranksnap.node.job_files.root import Found, JobRoot
from ranksnap.node.job_files.survey import Survey, listed
from ranksnap.node.job_files.temporary import Temporary
from ranksnap.node.keeper import included
from ranksnap.node.keeper.replica.separation import Separation
from ranksnap.node.keeper.workload import Workload
from ranksnap.node.linux import processes
from ranksnap.node.pods import saving
from ranksnap.node.pods.put_back import put_back
from ranksnap.node.state.image import Image

_HASHING_SECONDS = 5.0
"""How long preflight waits for digests. A job may have been given half a minute in which to be saved."""


def begin(job: Workload, name: str, saved: SavedFiles | None = None) -> None:
    """Before the job runs: from here on, what it makes is recorded."""
    root, creations = job.files(), job.namespaces.creations
    variables = {key: os.fsdecode(value.encode("latin-1")) for key, value in job.launch.env.items()}
    working = os.fsdecode(bytes.fromhex(saved.working) if saved else job.launch.cwd.encode("latin-1"))
    creations.begin(name, job.caller.uid, working, saved.part if saved else None)
    earlier = (os.fsdecode(bytes.fromhex(folder)) for folder in (saved.folders if saved else ()))
    _watch(job, root, [*temporary.named_by([variables]), *earlier], late=False)
    temporary.cover_other_mounts(root, creations, job.namespaces.init)


def survey(job: Workload, attempt: Attempt, footprint: Footprint, size: int) -> tuple[Footprint, list[str]]:
    """Preflight. Returns the footprint with the job's files in it, and warnings. `size` counts its nodes."""
    root, paths = job.files(), included.paths(job, attempt.includes)
    warnings = included.check(job, attempt.includes, alone=size == 1)
    with _temporary(job, root, paths) as folders:
        found = Survey(root, folders, paths, attempt.limits.temporary_mib, brought=_brought(job))
        found.take_made()
        found.take_held(held.by_processes(root, job.pids()))
    problems = list(found.problems(job.node))
    own = job.own_files()
    pod = own.use(saving.measure(own)) if own else None
    size = found.bytes + (pod.bytes if pod else 0)
    need = size + footprint.memory_bytes + footprint.gpu.bytes
    if size and not problems and (short := Image.shortage(job.node, need)):
        problems.append(f"{short} with the job's {'own' if own else 'temporary'} files. Free some room.")
    if problems:
        raise Refused("\n".join(problems))
    job.namespaces.creations.saved(list(found.carried))
    digests.forget_old()
    files = listed(found.needed, found.carried.values())
    files = digests.added_to(root, files, [file for file in files if file.role == "mapped"], _HASHING_SECONDS)
    # A migration checks its targets with these, while the job goes on writing.
    files = tuple(f.replace(spread=None) if f.role == "shared" else f for f in files)
    whole = footprint.replace(files=files, owner=root.owner, job=attempt.job, pod=pod)
    return whole, [f"on {job.node}, {warning}" for warning in folders.warnings] + warnings


def copy_ahead(job: Workload, copy: saving.Copy) -> str:
    """Before the pause, for a job in a pod. Returns a note."""

    def being_written() -> list[str]:
        holding = held.by_processes(job.files(), job.pids())
        return [path for path, roles in holding.items() if roles & temporary.WRITING]

    own = job.own_files()
    return _copied(lambda: copy.begin(own, being_written)) if own else ""


def _copied(work: Callable[[], int]) -> str:
    try:
        return f"copied {work() >> 20:,} MiB of the container's own files"
    except Refused as error:  # too late for that
        raise StepError(str(error)) from None
    except OSError as error:
        raise StepError(f"cannot copy the container's own files: {error.strerror}") from None


class Saving(ExitStack):
    """Around CRIU's dump, with the job stopped. What the job made is copied while CRIU works."""

    def __init__(self, job: Workload, attempt: Attempt, image: Image, copy: saving.Copy) -> None:
        super().__init__()
        self.note = ""
        self._job = job
        self._attempt = attempt
        self._image = image
        self._root = job.files()
        self._entries: dict[str, Carried] = {}
        self._archive = self.enter_context(Archive(image))
        self._folders = self.enter_context(ExitStack())
        threads, own = self.enter_context(ThreadPoolExecutor(2)), job.own_files()
        self._made = threads.submit(self._copy_made)
        self._own = threads.submit(_copied, partial(copy.finish, own)) if own else None

    def _copy_made(self) -> Survey:
        paths = included.paths(self._job, self._attempt.includes)
        self._archive.clear()
        folders = self._folders.enter_context(_temporary(self._job, self._root, paths))
        root, archive, entries = self._root, self._archive, self._entries

        def keep(file: OpenFile, found: Found) -> None:
            """No method, since a cycle through `self` would keep the root open until a collection."""
            entries[file.name] = archive.add(root, file, found)

        found = Survey(root, folders, paths, self._attempt.limits.temporary_mib, keep, _brought(self._job))
        found.take_made()
        return found

    def finish(self) -> None:
        """Once CRIU has written its images."""
        job, creations = self._job, self._job.namespaces.creations
        try:
            found = self._made.result()
            found.take_held(held.by_image(self._root, CriuImages(job.tools, self._image.criu)))
            missing = (f"{path}, which the job holds, is gone from {job.node}" for path in found.missing)
            if problems := [*found.problems(job.node), *missing]:
                raise StepError(problems[0])
            saved = SavedFiles(
                needed=tuple(found.needed),
                carried=tuple(self._entries[path] for path in sorted(self._entries)),
                folders=tuple(os.fsencode(folder).hex() for folder in creations.folders),
                working=os.fsencode(creations.working).hex(),
                part=creations.stamp.part,
                at=time.time_ns(),
            )
            self._archive.write_index(saved)
        except OSError as error:
            raise StepError(f"cannot copy the job's temporary files: {error.strerror}") from None
        self.note = self._own.result() if self._own else ""
        creations.saved(list(self._entries))
        included.save(job, self._image.included, self._attempt.includes)


def restore(
    job: Workload, attempt: Attempt, footprint: Footprint, replica: Separation | None
) -> tuple[str, ...]:
    """Puts the temporary and the included files back, ahead of CRIU. Returns warnings.

    The target is checked again first: it may have changed during the download, and now there is the
    image to compare with, and no limit on the time.
    """
    image, creations, warnings = Image.of(attempt), job.namespaces.creations, []
    if footprint.pod and (own := job.own_files()):
        put_back(own, image)
    saved, check = (archive := Archive(image)).read_index(), FileCheck(job.files(), job.node)
    saved = replica.own_temporary_folders(saved) if replica else saved
    begin(job, attempt.job, saved)
    if replica:
        replica.watch_windows()
    files = PutBack(check, creations, archive, saved, attempt.operation) if saved else None
    if files:
        files.homecoming.examine()
    check.examine(of_replicas.needed(footprint, new_replica=bool(attempt.replica)), None)
    if files and not check.problems:
        warnings = files.run()
    if check.problems:
        raise Refused("\n".join(check.summary()))
    if replica:
        replica.own_copies([file for file in footprint.files if not file.carried], archive)
    included.load(job, image.included, replica.left_as_they_are() if replica else ())
    return tuple(f"on {job.node}, {warning}" for warning in warnings)


def _temporary(job: Workload, root: JobRoot, paths: Sequence[str]) -> Temporary:
    creations = job.namespaces.creations
    _watch(job, root, temporary.named_by(map(processes.environment, job.pids())), late=True)
    return Temporary(root, creations, paths)


def _watch(job: Workload, root: JobRoot, folders: Iterable[str], *, late: bool) -> None:
    """Those among a pod's own files travel whole."""
    brought = _brought(job)
    others = [folder for folder in folders if not brought(root.resolve(folder))]
    temporary.watch(root, job.namespaces.creations, others, late=late)


def _brought(job: Workload) -> Callable[[str], bool]:
    return own.brings if (own := job.own_files()) else lambda _: False
