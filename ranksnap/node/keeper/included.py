"""The files that `--include` saves with a job. They are read and written with the job's rights."""

import errno
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ranksnap.model.errors import Refused, StepError
from ranksnap.node.keeper.workload import Workload

_TARS = ("/usr/bin/tar", "/bin/tar")


def paths(job: Workload, more: Sequence[str]) -> list[str]:
    """`more` are those of one checkpoint. Its command may have run on another machine, so links remain."""
    return list(dict.fromkeys([*job.launch.includes, *map(job.files().resolve, more)]))


def present(job: Workload, more: Sequence[str]) -> list[str]:
    return [path for path in paths(job, more) if _exists(job, path)]


def check(job: Workload, more: Sequence[str], *, alone: bool) -> list[str]:
    """Preflight. Returns warnings: where the job is not `alone` on this node, another may have a path."""
    root, warnings = job.files(), []
    for given in more:
        try:
            with root.find(path := root.resolve(given)) as found:
                if not root.permits(found, os.R_OK):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            fault = f"--include {given} cannot be saved on {job.node}: {error.strerror}."
            if alone or not isinstance(error, FileNotFoundError):
                raise Refused(f"{fault} Name a path that the job's user can read there.") from None
            warnings.append(fault)
        if path == "/":
            raise Refused(f"--include {given} leads to the root folder on {job.node}. Name a part of it.")
    if present(job, more):
        _find_tar(job)
    return warnings


def save(job: Workload, archive: Path, more: Sequence[str] = ()) -> None:
    if names := [_member(path) for path in present(job, more)]:
        with archive.open("wb") as file:
            _tar(job, ["--create", "--sparse", "--", *names], file)


def load(job: Workload, archive: Path, left_out: Sequence[str] = ()) -> None:
    exclusions = ["--anchored", "--no-wildcards", *(f"--exclude={_member(path)}" for path in left_out)]

    def extract(*options: str) -> None:
        with archive.open("rb") as file:
            _tar(job, ["--extract", "--same-permissions", *exclusions, *options], file)

    if archive.exists():
        try:
            extract("--overwrite")  # in place, since the nodes may share the folder and all write it
        except StepError:
            extract()  # a read-only file can only be replaced


def _member(path: str) -> str:
    return os.fsencode(path[1:]).decode("latin-1")


def _exists(job: Workload, path: str) -> bool:
    root = job.files()
    folder, name = os.path.split(path)
    return root.exists(os.path.join(root.resolve(folder), name))


def _find_tar(job: Workload) -> str:
    if not (tar := next((path for path in _TARS if _exists(job, path)), None)):
        raise Refused("--include needs GNU tar among the job's own files. Add it to the image.")
    return tar


def _tar(job: Workload, words: list[str], archive: IO[bytes]) -> None:
    tar = _find_tar(job)
    with tempfile.TemporaryFile() as errors:
        streams = [archive.fileno(), archive.fileno(), errors.fileno()]
        if job.namespaces.run(job.caller, [tar, "--numeric-owner", "--file=-", *words], streams):
            errors.seek(0)
            cause = errors.read(4096).decode(errors="replace").strip()
            raise StepError(f"cannot copy the --include files: {cause}")
