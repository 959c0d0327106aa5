"""ranksnap in an environment of its own: at first the release, and then the checkout in its place."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
from uv import find_uv_bin

from ranksnap.lab.daemon import Daemon
from ranksnap.toolchain import apt
from ranksnap.toolchain.cache import built
from ranksnap.toolchain.commands import run
from tests.cluster import BRIEF_READINGS, Cluster
from tests.fakes.gpu import FakeGpu

RELEASE = "a796570"
CHECKOUT = Path(__file__).parents[2]
_SOURCES = ("pyproject.toml", "README.md", "LICENSE", "ranksnap", "workflows", "activities", "migrations")
SCRIPTS = Path(__file__).with_name("scripts")


def unpack_release(folder: Path) -> Path:
    apt.install(["git"], print)
    folder.mkdir()
    # Under sudo, the checkout is another user's.
    archive = ["git", "-c", f"safe.directory={CHECKOUT}", "archive", RELEASE, *_SOURCES]
    tar = subprocess.run(archive, cwd=CHECKOUT, capture_output=True)
    assert tar.returncode == 0, f"this clone lacks {RELEASE}. Run `git fetch --unshallow`: {tar.stderr}"
    subprocess.run(["tar", "--extract"], input=tar.stdout, cwd=folder, check=True)
    return folder


class Installation(Cluster):
    """A home whose commands and processes all come from that environment."""

    def __init__(self, folder: Path):
        # The lease outlasts a restart of the server, also on a busy machine.
        super().__init__(folder / "home", tools=folder / "tools", lease_seconds=60, **BRIEF_READINGS)
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.tools = folder / "tools"
        # With no cuda-checkpoint, keepers run binding.py as well as inventory.py, both by their paths.
        self.gpu = FakeGpu(self.tools, binary=False)
        self.share.mkdir(parents=True)
        self._uv("venv", "--python", sys.executable, folder / "venv")
        self.packages = next(folder.glob("venv/lib/*/site-packages"))
        # Lends the dependencies but not the checkout, which only a .pth file in that folder leads to.
        (self.packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def spawn(self, *args, **options):
        installed = [self.python.with_name("ranksnap")]
        return super().spawn(*args, **{"cwd": self.share, **options, "program": installed})

    def script(self, name: str, *args) -> str:
        """Runs one of `scripts/` with the installed package. It must exit with 0."""
        argv = [self.python, SCRIPTS / name, *map(str, args)]
        done = subprocess.run(argv, env=self.env, cwd=self.share, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install_release(self) -> None:
        self._install(unpack_release(self.folder / "release"))
        compiled = built(f"tools-of-{RELEASE}", lambda out: self._setup(RANKSNAP_TOOLS=str(out)))
        self._take_bundle(compiled)

    def upgrade(self, bundle: Path | None) -> None:
        """Replaces the files, and restarts nothing. With no bundle, `setup` compiles what has changed."""
        (source := self.folder / "checkout").mkdir()
        run("cp", "--archive", *_SOURCES, source, cwd=CHECKOUT)
        self._install(source)
        if bundle:
            self._take_bundle(bundle)
        self._setup()
        self.ranksnap("server", "--migrate-only", env={"RANKSNAP_DATABASE": self.services.endpoints.database})

    def restart(self, name: str, *up: str) -> None:
        """As a service manager would: only that process gets a signal, so its keepers live on."""
        process = psutil.Process(Daemon(self.home, name).pid)
        process.terminate()
        process.wait(60)
        self.ranksnap(*up, "up")

    def keeper(self, id: str) -> psutil.Process:
        """It compares equal only to the very same process, even if its pid is used again."""
        (log,) = self.home.glob(f"node*/**/jobs/{id}/keeper.log")
        own = [p for p in self._keeper_processes() if Path(f"/proc/{p.pid}/fd/1").resolve() == log]
        (keeper,) = (process for process in own if process.parent() not in own)  # its deputy, if it has one
        return keeper

    def fork_server(self) -> psutil.Process:
        agent = Daemon(self.home, "agent").pid
        (server,) = (process for process in self._keeper_processes() if process.ppid() == agent)
        return server

    def _keeper_processes(self) -> list[psutil.Process]:
        command = [str(self.python), "-m", "ranksnap.node.keeper"]
        return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == command]

    def _install(self, source: Path) -> None:
        self._uv("pip", "install", "--python", self.python, "--no-deps", "--reinstall", source)
        shutil.rmtree(source)

    def _setup(self, **environment: str) -> None:
        self.ranksnap("setup", env=environment)
        (self.tools / "bin/cuda-checkpoint").unlink(missing_ok=True)  # `setup` adds it beside a real driver

    def _take_bundle(self, bundle: Path) -> None:
        for entry in set(self.tools.iterdir()) - {self.gpu.driver}:
            shutil.rmtree(entry)
        others = shutil.ignore_patterns("cuda-checkpoint*", ".complete")
        shutil.copytree(bundle, self.tools, ignore=others, dirs_exist_ok=True)

    def _uv(self, *args) -> None:
        run(find_uv_bin(), *args, env={"UV_SYSTEM_CERTS": "1"}, cwd=self.folder)
