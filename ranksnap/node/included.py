"""The files that `run --include` saves with a job. They are read and written with the job's rights."""

import os
import tempfile
from pathlib import Path
from typing import IO

from ranksnap.model.errors import StepError
from ranksnap.node.job_files.root import JobRoot, owner_of
from ranksnap.node.workload import Workload

_TARS = ("/usr/bin/tar", "/bin/tar")


def present(job: Workload) -> list[str]:
    return [path for path in job.launch.includes if _exists(job, path)]


def save(job: Workload, archive: Path) -> None:
    if names := [os.fsencode(path[1:]).decode("latin-1") for path in present(job)]:
        with archive.open("wb") as file:
            _tar(job, ["--create", "--sparse", "--", *names], file)


def load(job: Workload, archive: Path) -> None:
    def extract(*options: str) -> None:
        with archive.open("rb") as file:
            _tar(job, ["--extract", "--same-permissions", *options], file)

    if archive.exists():
        try:
            extract("--overwrite")  # in place, since the nodes may share the folder and all write it
        except StepError:
            extract()  # a read-only file can only be replaced


def _exists(job: Workload, path: str) -> bool:
    root = JobRoot(job.namespaces.root, owner_of(job.caller))
    folder, name = os.path.split(path)
    return root.exists(os.path.join(root.resolve(folder), name))


def _tar(job: Workload, words: list[str], archive: IO[bytes]) -> None:
    if not (tar := next((path for path in _TARS if _exists(job, path)), None)):
        raise StepError("--include needs GNU tar among the job's own files. Add it to the image.")
    with tempfile.TemporaryFile() as errors:
        streams = [archive.fileno(), archive.fileno(), errors.fileno()]
        if job.namespaces.run(job.caller, [tar, "--numeric-owner", "--file=-", *words], streams):
            errors.seek(0)
            cause = errors.read(4096).decode(errors="replace").strip()
            raise StepError(f"cannot copy the --include files: {cause}")
