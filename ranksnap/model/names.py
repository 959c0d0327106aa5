"""What a job or a node may be called. Standard library only, because `ranksnap run` imports it."""

import re
import zlib

from ranksnap.model.errors import BadUsage

MAX_NODES = 65536
MAX_NAME = 128
ENTRYPOINT = "@entrypoint"
"""As the first word of a pod's command, it stands for what its image would have run."""
_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_.-]{{0,{MAX_NAME - 1}}}")
_OWNER = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_OPERATION_ID = re.compile(r"op-[0-9a-f]{16}")


def is_operation_id(text: str) -> bool:
    return _OPERATION_ID.fullmatch(text) is not None


def check_name(name: str, what: str = "name") -> str:
    """Names become paths, task queues and URLs, so they are plain; and none looks like an id."""
    shown = repr(name if len(name) <= 40 else name[:40] + "...")
    if not _NAME.fullmatch(name):
        raise BadUsage(
            f"{shown} is not a valid {what}: use up to {MAX_NAME} letters, digits, '.', '_' or '-', "
            "starting with a letter or a digit"
        )
    if is_operation_id(name):
        raise BadUsage(f"{shown} is not a valid {what}: it looks like the id of an operation")
    return name


def check_job(name: str) -> str:
    """For a job that exists: `NAME`, or `NAME@OWNER`."""
    plain, at, owner = name.partition("@")
    if at and not _OWNER.fullmatch(owner):
        raise BadUsage(
            f"{name[:40]!r} is not a valid job name: write NAME, or NAME@OWNER as `ranksnap ls` has it"
        )
    check_name(plain, "job name")
    return name


def short(job: str) -> str:
    """What its owner calls it."""
    return job.partition("@")[0]


def qualified(job: str, owner: str) -> str:
    """`NAME@OWNER`. An owner such as `DOMAIN\\name` is written so that it fits in a path."""
    if not _OWNER.fullmatch(owner):
        checksum = zlib.crc32(owner.encode(errors="backslashreplace"))
        owner = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', owner)[:48]}:{checksum:08x}"
    return f"{short(job)}@{owner}"
