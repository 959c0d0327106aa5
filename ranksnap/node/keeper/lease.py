"""Runs a job's steps one at a time, and undoes them if the workflow falls silent.

The invariant: while anything is left to undo, either the attempt's lease is running or the attempt is
closed, and `tick` undoes a closed attempt once its lease is over. An attempt that is closed, or older
than the newest one seen, can run no step. So no order of messages leaves the job paused.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

from ranksnap.model.attempt import Attempt
from ranksnap.model.errors import RankLost, RanksnapError, StepError
from ranksnap.model.step import Entry

log = logging.getLogger(__name__)
T = TypeVar("T")
Undo = Callable[[], None]

RETRY_SECONDS = 2.0
_DIED = "the job's keeper died, and another has taken over"


class LeaseMemo(NamedTuple):
    attempt: Attempt | None
    closed: str | None
    to_undo: tuple[str, ...]
    paused_at: float | None


class Lease:
    def __init__(
        self, clock: Callable[[], float] = time.monotonic, changed: Callable[[], None] = lambda: None
    ) -> None:
        """`changed` has a new memo written."""
        self._clock = clock
        self._changed = changed
        self._taken_over = False
        self._turn = threading.Lock()
        """Held through a step or an undo, which nothing interrupts."""
        self._state = threading.Lock()
        """Held briefly, so that a lease can be renewed while a step runs."""
        self._attempt: Attempt | None = None
        self._closed: str | None = None
        self._deadline = math.inf
        self._undos: dict[Entry, Undo] = {}
        self._failures: dict[Entry, str] = {}
        self._results: dict[str, object] = {}
        self._paused_at: float | None = None
        self.pause_seconds: float | None = None

    @property
    def holding(self) -> bool:
        return bool(self._undos)

    def memo(self) -> LeaseMemo:
        return LeaseMemo(self._attempt, self._closed, tuple(map(str, self._undos.copy())), self._paused_at)

    def take_over(self, memo: LeaseMemo, undos: Mapping[Entry, Undo], *, needs_no_step: bool) -> None:
        """The attempt is closed, and undone at the next tick, since its steps' results are lost.

        One that needs no further step stays open, and so keeps the job paused as its own keeper would have.
        """
        self._attempt, self._closed, _, self._paused_at = memo
        self._undos, self._taken_over, self._deadline = dict(undos), True, self._clock()
        if self._attempt and needs_no_step and not self._closed:
            self._deadline += self._attempt.limits.lease_seconds
        else:
            self._close(_DIED)

    def step(self, attempt: Attempt, key: str, do: Callable[[], T]) -> T:
        """Runs `do` once for this key. A repeat gives the same result, or the same error."""
        with self._turn:
            self._adopt(attempt)
            if self._taken_over:
                self._close(_DIED)
            if key not in self._results:
                self.demand(attempt)
                try:
                    self._results[key] = do()
                except RanksnapError as error:
                    self._results[key] = error
                self._changed()
            if isinstance(result := self._results[key], RanksnapError):
                raise result
            return cast(T, result)

    def will_undo(self, step: Entry, undo: Undo) -> None:
        """A step calls this before it changes anything."""
        self._undos.setdefault(step, undo)
        self._changed()

    def start_pause(self) -> None:
        """A step calls this when it first holds the job up."""
        if self._paused_at is None:
            self._paused_at = self._clock()

    def bounded(self, seconds: float) -> float:
        """A step's timeout, cut to what `--max-pause` leaves."""
        assert self._attempt
        allowed = self._attempt.max_pause_seconds or math.inf
        return max(0.01, min(seconds, allowed, self._pause_limit() - self._clock()))

    def unwind(self, through: Entry | None = None) -> None:
        """Within a step or an undo: runs the undos in reverse, down to and including that step's, or all.

        One that fails does not stop the others, and is kept to be tried again.
        """
        steps = list(self._undos)
        wanted = steps if through is None else steps[steps.index(through) :] if through in steps else []
        self._changed()  # a successor must not take an attempt for open whose ranks have run
        for step in reversed(wanted):
            try:
                self._undos[step]()
            except Exception as error:
                log.warning("cannot undo %s", step, exc_info=not isinstance(error, RanksnapError))
                self._failures[step] = str(error)
            else:
                del self._undos[step]
                self._changed()
        if not self._undos:
            self.end_pause()
        failed = wanted if through is None else [through]
        if causes := [self._failures[step] for step in failed if step in self._undos]:
            self._close("a step could not be undone")  # and others have been, so the job may have run
            raise RankLost("; ".join(dict.fromkeys(causes)))

    def end_pause(self) -> None:
        if self._paused_at is not None:
            self.pause_seconds, self._paused_at = self._clock() - self._paused_at, None

    def finish(self) -> None:
        """Within a step: the attempt has done its work, and nothing of it is to be undone."""
        self._undos.clear()
        self._close("it has finished")

    def undo(self, attempt: Attempt, do: Callable[[], T]) -> T | None:
        """Closes the attempt, also one never heard of, so that a step which arrives late is refused.

        Then runs `do`, which unwinds. None means that the attempt was undone when its successor began.
        """
        with self._turn:
            if self._attempt and attempt.fence < self._attempt.fence:
                return None
            self._adopt(attempt)
            self._close("it is being rolled back")
            return do()

    def is_open(self, attempt: Attempt) -> bool:
        with self._state:
            return self._is_open(attempt)

    def renew(self, attempt: Attempt) -> bool:
        """Whether the attempt is still open."""
        with self._state:
            if not self._is_open(attempt):
                return False
            self._deadline = self._clock() + attempt.limits.lease_seconds
            return True

    def demand(self, attempt: Attempt) -> None:
        """A closed attempt never opens again, so passing this shows that the lease has held all along."""
        if not self.renew(attempt):
            raise StepError(f"the node gave the attempt up, because {self._closed or 'another has begun'}")

    def tick(self) -> None:
        """Called every moment. Waits for a running step, then undoes an attempt whose lease is over."""
        if self._overdue():
            with self._turn:
                if self._overdue():
                    log.warning("undoing the attempt, because %s", self._closed)
                    try:
                        self.unwind()
                    except RankLost:
                        self._deadline = self._clock() + RETRY_SECONDS

    @contextmanager
    def last_turn(self, patience: float) -> Iterator[None]:
        """For ending the job: lets a running step finish first, unless it hangs."""
        taken = self._turn.acquire(timeout=patience)
        try:
            self._close("the job has ended")
            yield
            self._undos.clear()
        finally:
            if taken:
                self._turn.release()

    def _is_open(self, attempt: Attempt) -> bool:
        return self._attempt is not None and attempt.fence == self._attempt.fence and not self._lapsed()

    def _adopt(self, attempt: Attempt) -> None:
        if self._attempt and attempt.fence < self._attempt.fence:
            raise StepError("the step came too late: a later attempt has begun")
        if self._attempt is None or attempt.fence > self._attempt.fence:
            self._close("a later attempt has begun")
            self.unwind()
            with self._state:
                self._attempt, self._closed, self._deadline = attempt, None, math.inf
                self._results, self.pause_seconds = {}, None
                self._taken_over = False
            self._changed()

    def _close(self, reason: str) -> None:
        with self._state:
            self._closed = self._closed or reason

    def _pause_limit(self) -> float:
        if self._attempt and self._attempt.max_pause_seconds and self._paused_at is not None:
            return self._paused_at + self._attempt.max_pause_seconds
        return math.inf

    def _lapsed(self) -> bool:
        """Closes an attempt whose time is up. A lease runs only while there is something to undo."""
        if self._closed is None and self._attempt and self._undos:
            if self._clock() >= self._pause_limit():
                self._closed = f"the pause reached --max-pause ({self._attempt.max_pause_seconds:g} s)"
                self._deadline = self._clock()
            elif self._clock() >= self._deadline:
                self._closed = f"its lease of {self._attempt.limits.lease_seconds:g} s ran out"
        return self._closed is not None

    def _overdue(self) -> bool:
        with self._state:
            return self._lapsed() and bool(self._undos) and self._clock() >= self._deadline
