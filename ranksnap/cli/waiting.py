"""Seeing an operation through: its progress, outages, Ctrl-C, and the report at the end."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

from ranksnap.api.client import Client
from ranksnap.api.schemas import LinkedOperation
from ranksnap.cli import report
from ranksnap.cli.output import plain, print_json, say
from ranksnap.cli.session import Outage
from ranksnap.model.errors import NotFound, RanksnapError, Refused, Unavailable
from ranksnap.model.retention import StoredCheckpoint
from ranksnap.model.steps import CHECK_GONE, CHECK_TARGET, PREFLIGHT, REHEARSE

_CHECKS = (PREFLIGHT.name, CHECK_GONE.name, CHECK_TARGET.name)
_QUIET_SECONDS = 4
_REMINDER_SECONDS = 5


class _Progress:
    """Silent at first, so that a refusal is all that its command prints."""

    def __init__(self) -> None:
        self._began = self._spoke = time.monotonic()
        self._shown: int | None = None

    def show(self, operation: LinkedOperation) -> None:
        now = time.monotonic()
        if operation.state != "running":
            return
        if self._shown is None:
            checking = all(step.step in _CHECKS for step in operation.steps)
            if checking and now - self._began < _QUIET_SECONDS:
                return
            say(f"{operation.title} {operation.id} of job {operation.job} is running")
            if operation.temporal_ui:
                say(f"  {operation.temporal_ui}")
            self._shown, self._spoke = 0, now
        for name, state, _, where, note in report.step_rows(operation.steps[self._shown :]):
            reason = f": {plain(str(note))}" if note and (name, state) == (REHEARSE.name, "skipped") else ""
            say(f"  {now - self._began:5.1f} s  {name} {state} on {where}{reason}")
            self._shown, self._spoke = len(operation.steps), now
        if now - self._spoke >= max(_REMINDER_SECONDS, (now - self._began) / 10):
            say(f"  {now - self._began:5.1f} s  still running")
            self._spoke = now


@contextlib.contextmanager
def _interrupts(noted: list[int]) -> Iterator[None]:
    """The first Ctrl-C is only noted, since a request in flight may start an operation all the same."""

    def note(number: int, _: object) -> None:
        noted.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def see_through(api: Client, start: Callable[[], LinkedOperation], as_json: bool) -> LinkedOperation:
    """Start an operation, wait for it, and report."""
    return reported(api, outcome(api, start, []), as_json)


def outcome(api: Client, start: Callable[[], LinkedOperation], interrupts: list[int]) -> LinkedOperation:
    """It is still `running` if we lost sight of it. A Ctrl-C is added to `interrupts`."""
    with _interrupts(interrupts):
        operation = start()
        return _wait(api, operation, interrupts) if operation.state == "running" else operation


def reported(api: Client, operation: LinkedOperation, as_json: bool) -> LinkedOperation:
    if as_json:
        print_json(operation)
    elif operation.state not in ("refused", "running"):
        saved = None
        with contextlib.suppress(Unavailable):
            saved = stored(api, operation)
        report.print_operation(operation, saved)
    reasons = (operation.error or "").splitlines()
    for reason in filter(None, reasons) if operation.state == "refused" else reasons[:1]:
        say(f"ranksnap: {operation.title} {report.words(operation.state)}: {reason}")
    for line in reasons[1:] if operation.state != "refused" else ():
        say(f"  {line}")
    return operation


def stored(api: Client, operation: LinkedOperation) -> StoredCheckpoint | None:
    with contextlib.suppress(NotFound):
        return api.stored_checkpoint(operation.checkpoint) if operation.checkpoint else None
    return None


def _wait(api: Client, operation: LinkedOperation, interrupts: list[int]) -> LinkedOperation:
    progress, outage, cancelled = _Progress(), Outage(), False
    lost_sight = f"It may still be running: see `ranksnap show {operation.id}`."
    try:
        while operation.state == "running":
            try:
                if interrupts and not cancelled:
                    with contextlib.suppress(Refused):
                        api.cancel(operation.id)
                        say("Cancelling, and waiting for the rollback. Ctrl-C again leaves it to the server.")
                    cancelled = True
                for count, seen in enumerate(api.progress(operation.id)):
                    progress.show(operation := seen)
                    # A stream begins even while Temporal is away, but does not go on.
                    if count:
                        outage.end()
                    if interrupts and not cancelled:
                        break
            except (NotFound, Unavailable) as error:
                # An operation is not found until its workflow has taken its first step.
                progress.show(operation)
                if not outage.endure(error, quietly=isinstance(error, NotFound)):
                    raise
    except RanksnapError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        return operation.replace(error=f"gave up waiting: {cause}. {lost_sight}")
    except KeyboardInterrupt:
        return operation.replace(error=f"interrupted. {lost_sight}")
    return operation
