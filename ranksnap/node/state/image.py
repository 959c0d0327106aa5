"""A node's image: the folder that a dump fills and a restore reads."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

from ranksnap import paths
from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import StepError
from ranksnap.model.host import Footprint, TcpSocket
from ranksnap.model.record import Record
from ranksnap.node.criu.pool import Pool
from ranksnap.node.gpu import host_memory
from ranksnap.node.linux.caller import Caller
from ranksnap.node.linux.syscalls import closing
from ranksnap.node.state.keeper_protocol import Launch


class SavedJob(Record):
    """What a restore needs that CRIU does not save."""

    version: Literal[1, 2] = 1
    """2 if the image has `gpu_memory`, so that a release which would ignore that refuses it."""
    footprint: Footprint
    launch: Launch
    caller: Caller
    root: Path = Path("/")
    """Where the node that saved it could see the job's files."""
    streams: tuple[int, ...] = ()
    """The inodes of the pipes that were its standard streams."""
    threads: Mapping[int, tuple[int, ...]] = {}
    """Each thread's id in the job, with its CPUs if it is pinned."""
    running: tuple[int, ...] = ()
    """The ids of the processes that were stopped for the dump, and not by their user."""
    verbs_ranks: int = 0
    closing: tuple[TcpSocket, ...] = ()
    """The node's connections that belonged to no process any more, and so could not be saved."""

    @property
    def has_gpu_memory(self) -> bool:
        return self.version >= 2


class Image:
    def __init__(self, folder: Path, attempt: int | None = None) -> None:
        self.folder = folder
        self.attempt = attempt
        """An operation's attempts share the folder. One that has been overtaken must not remove it."""
        self.criu = folder / "criu"
        self.gpu = folder / "gpu"
        """What the driver saves."""
        self.gpu_memory = folder / "gpu-memory"
        """What the ranks own."""
        self.pool = Pool(folder / "pool", self.criu)
        self.fetching = folder / "fetching"
        """Exists until `fetch` hands the image to the keeper, which edits it."""
        self.shm = folder / "shm.tar"
        self.included = folder / "included.tar"

    @staticmethod
    def home() -> Path:
        """Where all of the node's images are. It may be a disk of its own."""
        (folder := paths.node_dir() / "images").mkdir(mode=0o700, exist_ok=True)
        return folder

    @staticmethod
    def cache() -> Path:
        """What the node has fetched for replicas. It may be a disk of its own, and be emptied at any time."""
        return paths.node_dir() / "cache"

    @classmethod
    def shortage(cls, node: str, need: int, needer: str = "the image ") -> str | None:
        """The start of a sentence, if there is not that much room, even without the cache."""
        with suppress(OSError):
            if (
                need > shutil.disk_usage(cls.home()).free
                and cls.cache().stat().st_dev == cls.home().stat().st_dev
            ):
                for shelf in cls.cache().iterdir():
                    shutil.rmtree(shelf, ignore_errors=True)
        if need <= (free := shutil.disk_usage(cls.home()).free):
            return None
        return (
            f"{node} has {free >> 20:,} MiB free in {cls.home()}, and {needer}needs about {need >> 20:,} MiB"
        )

    @classmethod
    def of(cls, attempt: Attempt) -> "Image":
        part = f"+{attempt.part}" if attempt.part else ""
        return cls(cls.home() / f"{attempt.operation}.{attempt.job}{part}", attempt.number)

    @classmethod
    def all(cls) -> list["Image"]:
        return [cls(folder) for folder in cls.home().glob("op-*")]

    @property
    def job_and_operation(self) -> tuple[str, str]:
        operation, _, job = self.folder.name.partition(".")
        return job.partition("+")[0], operation

    def pages_among(self, names: Iterable[str]) -> set[str]:
        """The GPUs' data, which a restore streams. Names are relative to the folder."""
        return {n for n in names if n.startswith(f"{self.gpu_memory.name}/") and n.endswith(".pages")}

    def create(self) -> None:
        """Keeps the staging files, which are made ahead of the dump."""
        if self.attempt is not None:
            self.folder.with_name(f"{self.attempt}.{self.folder.name}").touch()
        with suppress(FileNotFoundError), self._locked(fcntl.LOCK_SH):  # waits for a removal that has begun
            shutil.rmtree(self.criu, ignore_errors=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.criu.mkdir()

    def pinned(self) -> AbstractContextManager[None]:
        """While a staging file is the only copy of a rank's GPU memory, nothing may remove it."""
        return self._locked(fcntl.LOCK_SH)

    def remove(self) -> None:
        """Leaves a pinned image alone. The agent comes back to it when it tidies up."""
        with suppress(FileNotFoundError, BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            if all(map(self._outranks, self._claims())):
                host_memory.free(self.gpu)
                host_memory.free(self.gpu_memory)
                self.pool.free()
                shutil.rmtree(self.folder, ignore_errors=True)
        if not self.folder.exists():
            for claim in filter(self._outranks, self._claims()):
                claim.unlink(missing_ok=True)

    def _claims(self) -> list[Path]:
        """An empty file for each attempt that has used the folder. They lie beside it, not to be stored."""
        return list(self.folder.parent.glob(f"[0-9]*.{self.folder.name}"))

    def _outranks(self, claim: Path) -> bool:
        return self.attempt is None or self.attempt >= int(claim.name.partition(".")[0])

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        with closing(os.open(self.folder, os.O_DIRECTORY)) as fd:
            fcntl.flock(fd, how)
            yield

    def write(self, job: SavedJob) -> None:
        (self.folder / "job.json").write_text(job.model_dump_json())

    def read(self) -> SavedJob:
        try:
            return SavedJob.model_validate_json((self.folder / "job.json").read_bytes())
        except FileNotFoundError:
            raise StepError("the node has discarded its image, because the attempt was given up") from None
