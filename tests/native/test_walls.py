"""What each C file may reach, and what each library exports, as the built files' symbols show."""

import re
import subprocess

import pytest

from ranksnap.toolchain.commands import run
from tests.native.verbs_rig import NATIVE

# A file of the verbs library may use the ground, and those that its row names, if they come before it.
GROUND = {"control", "loaded", "map", "ids", "hosts", "real", "gate", "mailbox", "device"}
MAY_USE = {
    "control": "",
    "loaded": "",
    "map": "",
    "ids": "",
    "hosts": "",
    "dlsym": "",
    "real": "dlsym",
    "gate": "",
    "mailbox": "",
    "device": "",
    "sysfs": "",
    # The objects
    "absent": "dlsym",
    "query": "dlsym",
    "memory": "",
    "address": "",
    "events": "",
    "poll": "address",
    "cq": "events poll",
    "cq_ex": "cq poll",
    "receive": "",
    "srq": "events receive",
    "send": "cq poll",
    "ah": "address send",
    "qp": "cq events poll receive send",
    "qp_state": "address qp receive send",
    "send_ex": "qp send",
    # rdma_cm
    "cm_kernel": "",
    "cm_address": "address",
    "cm_id": "cm_address cm_kernel",
    "cm": "cm_address cm_id cm_kernel",
    "cm_restore": "cm_address cm_id cm_kernel",
    # The table of operations, and the keeper's requests
    "context": "cm cq cq_ex events memory poll query receive send send_ex sysfs",
    "dmabuf": "context memory",
    "pinning": "context dmabuf memory",
    "placeholders": "context",
    "survey": "cm_restore context dmabuf pinning qp_state receive",
    "rebuild": "address ah cm_restore context cq dmabuf events memory pinning placeholders qp qp_state "
    "receive srq sysfs",
    "requests": "cm_id cm_restore context dmabuf events pinning placeholders poll qp_state rebuild "
    "receive send survey",
}
# The one way up. The first verb may come before any constructor of ours, so these cannot be registered.
UPWARD = {("gate", "handle_request"), ("gate", "disown_all")}
FUZZED = {"ids_parse", "aliases_parse"}


def symbols(*arguments):
    """Name -> nm's letter for its kind."""
    return dict(line.split()[:2] for line in run("nm", "--portability", *arguments).splitlines())


def exports(part):
    return " ".join(
        re.findall(r"^EXPORTS [:+]= (.*)", (NATIVE / part / "Makefile").read_text(), re.M)
    ).split()


def make(part, folder, *settings):
    argv = ["make", "-j2", "CFLAGS=-O0", f"OUT={folder}", f"BUILD={folder}", *settings]
    return subprocess.run(argv, cwd=NATIVE / part, capture_output=True, text=True)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walls")
    made = make("verbs", folder)
    assert made.returncode == 0, made.stderr
    return {path.stem: symbols("--extern-only", path) for path in folder.glob("verbs/*.o")}


@pytest.fixture(scope="module")
def owners(objects):
    return {name: file for file, table in objects.items() for name, kind in table.items() if kind not in "Uw"}


@pytest.fixture(scope="module")
def uses(objects, owners):
    return {
        (file, name) for file, table in objects.items() for name in table if owners.get(name, file) != file
    }


def test_a_file_uses_just_what_the_table_gives_it(objects, owners, uses):
    found = {file: set() for file in objects}
    for file, name in uses - UPWARD:
        found[file].add(owners[name])
    assert {file: " ".join(sorted(used - GROUND)) for file, used in found.items()} == MAY_USE
    rows = list(MAY_USE)
    assert not [(file, other) for file in rows for other in found[file] - set(rows[: rows.index(file)])]


def test_what_no_other_file_uses_is_static(owners, uses):
    # Other libraries compile in these two files as well.
    own = {name for name, file in owners.items() if file not in ("control", "loaded")}
    assert own - {name for _, name in uses} - set(exports("verbs")) == FUZZED


def test_no_file_shares_a_variable_but_the_phase(objects):
    assert [name for table in objects.values() for name, kind in table.items() if kind in "BCD"] == ["phase"]


LIBRARIES = sorted(file.parent.name for file in NATIVE.glob("*/Makefile") if "library.mk" in file.read_text())


@pytest.mark.parametrize("part", LIBRARIES)
def test_a_library_exports_its_list_and_names_no_version(tools, part):
    (library,) = tools.glob(f"p*/*ranksnap_{part.removesuffix('_plugin')}.so")
    # nm would show a version as part of the name.
    assert sorted(symbols("--dynamic", "--defined-only", library)) == sorted(exports(part))


@pytest.mark.parametrize("part", [part for part in LIBRARIES if not part.endswith("_plugin")])
def test_a_preloaded_library_needs_nothing_newer_than_glibc_2_35_wherever_it_is_built(tools, part):
    needed = " ".join(symbols("--dynamic", "--undefined-only", tools / f"preload/libranksnap_{part}.so"))
    assert max(map(int, re.findall(r"@GLIBC_2\.(\d+)", needed))) <= 35
    assert not re.findall(r"\w*(?:scanf|strtou?(?:ll?|[iu]max))@", needed), "built on 2.38, these need 2.38"


def test_a_listed_name_that_is_missing_fails_the_link(tmp_path):
    made = make("gpu_staging", tmp_path, "EXPORTS=pthread_create misspelt")
    assert made.returncode != 0
    assert "misspelt" in made.stderr
