"""ranksnap's own C: each folder of `ranksnap/native` that has a Makefile is one part."""

import os
from functools import partial
from pathlib import Path

from ranksnap.toolchain import criu
from ranksnap.toolchain.cache import digest, files_under, scratch
from ranksnap.toolchain.commands import Say, run
from ranksnap.toolchain.parts import Part

PACKAGES = ("libibverbs-dev", "librdmacm-dev", "clang", "libbpf-dev")
PREFIX = "native-"
SOURCES = Path(__file__).parent.parent / "native"


def parts(say: Say, sources: Path = SOURCES) -> list[Part]:
    """A part is made from its own folder and from the shared code, which lies in no part's folder."""
    folders = sorted(makefile.parent for makefile in sources.glob("*/Makefile"))
    files = [file for file in files_under(sources) if file.suffix != ".pyc"]
    shared = [file for file in files if not any(file.is_relative_to(folder) for folder in folders)]
    found = []
    for folder in folders:
        inputs = shared + [file for file in files if file.is_relative_to(folder)]
        contents = (digest(str(file.relative_to(sources)), file.read_bytes()) for file in inputs)
        recipe = digest(criu.part(say).recipe, *contents)
        found.append(Part(PREFIX + folder.name, recipe, partial(_make, folder, say=say)))
    return found


def _make(folder: Path, out: Path, say: Say) -> None:
    with scratch() as build:
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        run("make", jobs, f"OUT={out}", f"BUILD={build}", f"CRIU_SRC={criu.source(say)}", cwd=folder)
