import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranksnap.model.errors import RanksnapError
from ranksnap.toolchain import cache, install, native
from ranksnap.toolchain.parts import Part, ToolsFolder

MAKEFILE = """
all:
\tmkdir -p $(OUT)/preload
\tcat own.c ../shared/shared.h > $(OUT)/preload/{name}.so
"""


@pytest.fixture
def sources(tmp_path, tools):
    root = tmp_path / "native"
    for name in ("first", "second", "shared"):
        (root / name).mkdir(parents=True)
    (root / "shared/shared.h").write_text("shared 1\n")
    for name in ("first", "second"):
        (root / name / "own.c").write_text(f"{name} 1\n")
        (root / name / "Makefile").write_text(MAKEFILE.format(name=name))
    return root


@pytest.fixture
def folder(tmp_path, sources):
    made = ToolsFolder(tmp_path / "tools")
    for part in native.parts(print, sources):
        made.install(part)
    return made


def outdated(folder, sources):
    return [part.name for part in native.parts(print, sources) if not folder.has(part)]


def test_the_same_sources_in_another_checkout_are_not_built_again(folder, sources, tmp_path):
    elsewhere = shutil.copytree(sources, tmp_path / "elsewhere", copy_function=shutil.copy)
    assert (folder.path / "preload/first.so").read_text() == "first 1\nshared 1\n"
    assert outdated(folder, elsewhere) == []


def test_a_change_outdates_the_parts_that_are_made_from_it(folder, sources):
    (sources / "first/own.c").write_text("first 2\n")
    assert outdated(folder, sources) == ["native-first"]
    (sources / "shared/shared.h").write_text("shared 2\n")
    assert outdated(folder, sources) == ["native-first", "native-second"]


def test_a_deleted_file_outdates_its_part(folder, sources):
    (folder.path / "preload/second.so").unlink()
    assert outdated(folder, sources) == ["native-second"]


def test_a_file_in_use_is_replaced_and_not_overwritten(folder, sources):
    library = folder.path / "preload/first.so"
    (sources / "first/own.c").write_text("first 2\n")
    with library.open() as in_use:
        folder.install(native.parts(print, sources)[0])
        assert in_use.read().startswith("first 1")
    assert library.read_text().startswith("first 2")


def test_a_failed_build_shows_why_and_leaves_the_old_files(folder, sources):
    (sources / "first/own.c").unlink()
    with pytest.raises(RanksnapError, match=r"own\.c: No such file"):
        folder.install(native.parts(print, sources)[0])
    assert (folder.path / "preload/first.so").read_text() == "first 1\nshared 1\n"


def test_a_library_that_is_no_longer_made_is_removed(folder, sources):
    (sources / "first/Makefile").write_text(MAKEFILE.format(name="renamed"))
    folder.install(native.parts(print, sources)[0])
    assert sorted(path.name for path in folder.path.glob("preload/*")) == ["renamed.so", "second.so"]


@pytest.mark.root
def test_a_part_of_another_release_is_removed(tools, tmp_path):
    folder = ToolsFolder(shutil.copytree(tools, tmp_path / "tools"))
    folder.install(Part("native-retired", "recipe", lambda out: (out / "retired.so").touch()))
    assert (folder.path / "retired.so").exists()
    install.install_tools(folder.path, print)
    assert not (folder.path / "retired.so").exists()


def test_callers_at_the_same_time_share_one_build(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKSNAP_CACHE", str(tmp_path))
    builds, together = [], threading.Barrier(4)

    def build(into):
        builds.append(into)
        subprocess.run(["touch", into / "result"], check=True)

    def ask(_):
        together.wait()
        return (cache.built("thing", build) / "result").exists()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(ask, range(4)))
    assert len(builds) == 1


def test_an_interrupted_build_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKSNAP_CACHE", str(tmp_path))

    def interrupted(into):
        (into / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.built("thing", interrupted)
    done = cache.built("thing", lambda into: (into / "whole").touch())
    assert [path.name for path in done.glob("[!.]*")] == ["whole"]
