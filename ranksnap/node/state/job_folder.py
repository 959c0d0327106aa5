"""What a node keeps about one stay of a job. It is all that a restarted agent needs to find the job."""

import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from ranksnap import paths
from ranksnap.model.attempt import Attempt
from ranksnap.model.events import NewEvent, NodeLeft
from ranksnap.model.job import Departure
from ranksnap.model.manifest import Tree
from ranksnap.model.names import short
from ranksnap.model.pod import inherits
from ranksnap.model.record import Record

KEPT_DAYS = 30


class Stay(Record):
    job: str
    node: str
    keeper: str
    user: str
    size: int
    arrival: NewEvent | None = None
    """What the agent reports for a job that `run` started. A restore's workflow reports its own."""
    index: int | None = None
    family: str | None = None
    """For a replica: the job that it descends from."""

    def is_of(self, job: str, user: str) -> bool:
        """Whether that user means it by that name."""
        return short(self.job) == job and inherits(user, self.user, job)


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = path / "keeper.sock"
        self.log = path / "output.log"
        self.keeper_log = path / "keeper.log"
        self.criu_log = path / "criu.log"
        """Of the latest dump or restore."""
        self.hosts = path / "hosts"
        """What a job that has moved sees as /etc/hosts."""
        self.refused = path / "refused"
        """Exists while the job runs under a name that the ledger has given to another."""
        self.reported = path / "reported"
        """Exists once the ledger knows that the stay is over."""

    @classmethod
    def of(cls, keeper: str) -> "JobFolder":
        if Path(keeper).name != keeper or keeper.startswith("."):
            raise ValueError(f"{keeper!r} is not a keeper's id")
        return cls(paths.node_dir() / "jobs" / keeper)

    @classmethod
    def unreported(cls) -> list["JobFolder"]:
        folders = (cls(file.parent) for file in paths.node_dir().glob("jobs/*/stay.json"))
        return [folder for folder in folders if not folder.reported.exists()]

    @classmethod
    def expire(cls) -> None:
        """Removes the folders, logs included, of stays that ended long ago."""
        for mark in list(paths.node_dir().glob("jobs/*/reported")):
            if time.time() - mark.stat().st_mtime > KEPT_DAYS * 86_400:
                shutil.rmtree(mark.parent, ignore_errors=True)

    @classmethod
    def running(cls) -> list["JobFolder"]:
        return [folder for folder in cls.unreported() if folder.socket.exists() and not folder.departure()]

    def claim(self) -> bool:
        """Makes the folder. Only the first claim succeeds, so a keeper is started at most once."""
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            self.path.mkdir()
        except FileExistsError:
            return False
        return True

    def write_stay(self, stay: Stay) -> None:
        self._write("stay.json", stay)

    def stay(self) -> Stay:
        return Stay.model_validate_json((self.path / "stay.json").read_bytes())

    def write_init(self, pid: int) -> None:
        with suppress(OSError):  # a keeper's successor must start on a full disk too
            (self.path / "init").write_text(str(pid))

    def inits_of_kin(self) -> list[int]:
        found, family = [], (own := self.stay()).family or own.job
        for folder in self.running():
            with suppress(OSError, ValueError):  # it has just begun, or ended
                if ((stay := folder.stay()).family or stay.job) == family and stay.job != own.job:
                    found.append(int((folder.path / "init").read_text()))
        return list(filter(None, found))

    def rename(self, job: str | None) -> Stay:
        """Once its join is in the ledger, under that name if not under its own."""
        stay = self.stay()
        if job and stay.arrival:
            self.write_stay(stay := stay.replace(job=job, arrival=stay.arrival.replace(job=job)))
        return stay

    def write_departure(self, departure: NewEvent) -> None:
        self._write("departure.json", departure)

    def departure(self) -> NewEvent | None:
        try:
            return NewEvent.model_validate_json((self.path / "departure.json").read_bytes())
        except FileNotFoundError:
            return None

    def write_barrier(self, attempt: Attempt) -> None:
        with suppress(OSError):  # Without it, the checkpoint needs the keeper to the end.
            self._write("barrier.json", attempt)

    def passed_barrier(self, attempt: Attempt) -> bool:
        """Whether the keeper heard, while it still held the job, that all nodes had dumped."""
        with suppress(FileNotFoundError):
            noted = Attempt.model_validate_json((self.path / "barrier.json").read_bytes())
            return noted.fence == attempt.fence
        return False

    def write_last_image(self, tree: Tree) -> None:
        with suppress(OSError):  # Without it, the next upload only sends more.
            self._write("image.json", tree)

    def last_image(self) -> list[Tree]:
        """What this stay last saved, or was restored from, if anything."""
        try:
            return [Tree.model_validate_json((self.path / "image.json").read_bytes())]
        except (OSError, ValueError):
            return []

    def _write(self, name: str, record: Record) -> None:
        draft = self.path / f"{name}.new"
        draft.write_text(record.model_dump_json())
        draft.replace(self.path / name)


def departure_event(
    job: str,
    node: str,
    keeper: str,
    actor: str,
    reason: Departure,
    exit_code: int | None = None,
    paused: tuple[str, ...] = (),
) -> NewEvent:
    body = NodeLeft(node=node, keeper=keeper, reason=reason, exit_code=exit_code, paused=paused)
    return NewEvent(key=f"{keeper}/left", job=job, time=datetime.now(UTC), actor=actor, body=body)
