"""CRIU's own static tests, built from its source into the cache, and one of them as a job.

Such a test sets something up, detaches, waits for SIGTERM, checks itself and writes PASS.
"""

import ast
import os
import pwd
import shutil
import tempfile
from functools import partial
from pathlib import Path

from ranksnap.toolchain import criu
from ranksnap.toolchain.cache import built, digest, scratch
from ranksnap.toolchain.commands import run
from tests.cluster import wait_until
from tests.exchange import LabJob

_STATIC = "test/zdtm/static"
_ARGUMENTS = {"TST_NOFILE": (), "TST_FILE": ("--filename=file",), "TST_DIR": ("--dirname=folder",)}
_NOBODY = pwd.getpwnam("nobody")
_SCRIPT = """
"$@" --pidfile=pid --outfile=out && : > ready || exit
until [ -e go ]; do sleep 0.1; done
kill $(cat pid)
until [ -e out ] || ! kill -0 $(cat pid); do sleep 0.1; done
"""


def unprivileged():
    """The arguments of each test that CRIU runs by default on this architecture, as an ordinary user."""
    folder = criu.source(print) / _STATIC
    found = {}
    for variable, arguments in _ARGUMENTS.items():
        rule = f"names: ; @echo $({variable})"
        listed = run(
            "make", "-sf", "Makefile", "-f", "-", "no-deps-targets=names", "names", cwd=folder, stdin=rule
        )
        found |= {name: arguments for name in listed.split() if _is_ordinary(folder / f"{name}.desc")}
    return found


def _is_ordinary(description):
    text = description.read_text() if description.exists() else "{}"
    if "suid" in text or "noauto" in text:
        return False
    return ast.literal_eval(text).get("arch", os.uname().machine) == os.uname().machine


def programs(names):
    """The folder that holds them."""
    source = criu.source(print)
    return built(f"{source.name}-tests-{digest(*sorted(names))}", partial(_compile, source, sorted(names)))


def _compile(source, names, out):
    with scratch() as tree:
        shutil.copytree(
            source, tree, symlinks=True, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.[od]")
        )
        options = (f"-j{len(os.sched_getaffinity(0))}", "USERCFLAGS=-Wno-error -g0", "no-deps-targets=%")
        run("make", *options, "-C", "../lib", "libzdtmtst.a", cwd=tree / _STATIC)
        run("make", *options, *names, cwd=tree / _STATIC)
        for name in names:
            shutil.copy(tree / _STATIC / name, out)


class CriuTest(LabJob):
    def start(self, program, arguments):
        self.folder.rmdir()
        # Where any user can reach it, and where its files are not temporary ones, which would travel.
        self.folder = Path(tempfile.mkdtemp(prefix="ranksnap-criu-", dir="/srv"))
        for path in (self.folder, shutil.copy(program, self.folder)):
            os.chown(path, _NOBODY.pw_uid, _NOBODY.pw_gid)
        nobody = ["setpriv", f"--reuid={_NOBODY.pw_uid}", f"--regid={_NOBODY.pw_gid}", "--clear-groups"]
        command = [*nobody, "sh", "-c", _SCRIPT, "sh", f"./{program.name}", *arguments]
        self.cluster.start(self.name, {"n1": command}, cwd=self.folder)
        wait_until(lambda: (self.folder / "ready").exists() or not self.api.job(self.name).live)
        assert (self.folder / "ready").exists(), f"it did not start: {self._report()}"

    def finish(self):
        (self.folder / "go").touch()
        self.exit_codes()
        assert "PASS" in self._report() and "FAIL" not in self._report(), self._report()

    def _report(self):
        return "".join(file.read_text(errors="replace") for file in self.folder.glob("out*"))[-600:]

    def clean_up(self):
        super().clean_up()
        shutil.rmtree(self.folder)
