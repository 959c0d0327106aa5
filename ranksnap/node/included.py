"""The files that `run --include` saves with a job. They are read and written with the job's rights."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ranksnap.model.errors import StepError
from ranksnap.node.image import Owner
from ranksnap.node.namespaces import Namespaces


def save(namespaces: Namespaces, owner: Owner, includes: Sequence[str], archive: Path) -> None:
    present = [path for path in map(Path, includes) if (namespaces.root / path.relative_to("/")).exists()]
    if present:
        names = [str(path.relative_to("/")) for path in present]
        with archive.open("wb") as file:
            _tar(namespaces, owner, ["--create", "--sparse", "--", *names], None, file)


def load(namespaces: Namespaces, owner: Owner, archive: Path) -> None:
    def extract(*options: str) -> None:
        with archive.open("rb") as file:
            _tar(namespaces, owner, ["--extract", "--same-permissions", *options], file, None)

    if archive.exists():
        try:
            extract("--overwrite")  # in place, since the nodes may share the folder and all write it
        except StepError:
            extract()  # a read-only file can only be replaced


def _tar(
    namespaces: Namespaces, owner: Owner, words: list[str], source: IO[bytes] | None, sink: IO[bytes] | None
) -> None:
    groups = f"--groups={','.join(map(str, owner.groups))}" if owner.groups else "--clear-groups"
    as_owner = ["setpriv", f"--reuid={owner.uid}", f"--regid={owner.gid}", groups, "--reset-env", "--"]
    command = namespaces.enter([*as_owner, "tar", "--numeric-owner", "--file=-", "--directory=/", *words])
    done = subprocess.run(command, stdin=source, stdout=sink, stderr=subprocess.PIPE)
    if done.returncode:
        raise StepError(f"cannot copy the --include files: {done.stderr.decode(errors='replace').strip()}")
