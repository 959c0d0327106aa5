"""Builds the job in tests/jobs/default_nccl, whose ranks share GPU memory as NCCL does by default."""

import subprocess
from pathlib import Path

from tests.gpu.ranks import JOBS

_SOURCES = JOBS / "default_nccl"


def build(folder: Path, driver: Path) -> Path:
    """Returns the rank. It finds its own libnccl beside it, ahead of the one in the `driver`'s folder."""
    compiler = ["cc", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror"]
    library = [path for path in sorted(_SOURCES.glob("*.c")) if path.name != "rank.c"]
    for arguments in (
        ["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-o", "libnccl.so.2", *library, "-libverbs"],
        ["-Wl,--disable-new-dtags,-rpath,$ORIGIN", "-o", "rank", _SOURCES / "rank.c", "libnccl.so.2"],
    ):
        subprocess.run([*compiler, *arguments, driver / "libcuda.so.1"], cwd=folder, check=True)
    return folder / "rank"
