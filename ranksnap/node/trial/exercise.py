"""One thing that a rank keeps doing and checking, on a thread of its own."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from statistics import median
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
STEPS_IN_A_CHECK = 3
_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.05, 3.0
_IDLE_FOR_EACH_BUSY = 50
"""So that on a slow or crowded node the job leaves the processor to the checkpoint."""
_MEASURE_SECONDS = 0.25
_FEWEST_ROUNDS = 5
_ROUND_SECONDS = 0.01
_MOST_BLOCKS = 64


class Lacking(Exception):
    """The hardware or its driver does not offer it."""


class Pace(NamedTuple):
    bytes_per_second: float
    latency_seconds: float


class Exercise:
    def step(self) -> None:
        """A little of the work."""
        raise NotImplementedError

    def inspect(self) -> None:
        """Checks all that the steps have left unchecked."""
        raise NotImplementedError

    def measure(self) -> Pace | None:
        return None

    def close(self) -> None:
        """Only one that was made for a single check is closed."""


class Worker:
    """After a failure it does nothing more, and gives that failure as the answer to everything."""

    def __init__(self, begin: Callable[[], Exercise], *, lasting: bool = True) -> None:
        self._tasks = queue.SimpleQueue[tuple[Callable[[Exercise], Any], Future[Any]]]()
        self._busy = False
        self._lasting = lasting
        threading.Thread(target=self._work, args=(begin,), daemon=True).start()

    def check(self) -> "Future[None]":
        """From then on it keeps stepping."""
        return self._ask(self._check)

    def rest(self) -> "Future[None]":
        return self._ask(self._rest)

    def measure(self) -> "Future[Pace | None]":
        return self._ask(lambda exercise: exercise.measure())

    def _check(self, exercise: Exercise) -> None:
        try:
            for _ in range(STEPS_IN_A_CHECK):
                exercise.step()
            exercise.inspect()
            self._busy = True
        finally:
            if not self._lasting:
                exercise.close()

    def _rest(self, _: Exercise) -> None:
        self._busy = False

    def _ask(self, task: Callable[[Exercise], _T]) -> "Future[_T]":
        self._tasks.put((task, answer := Future[_T]()))
        return answer

    def _work(self, begin: Callable[[], Exercise]) -> None:
        answer = None
        try:
            exercise, pause = begin(), _TICK_SECONDS
            while True:
                try:
                    task, answer = self._tasks.get(timeout=pause if self._busy else None)
                except queue.Empty:
                    began = time.monotonic()
                    exercise.step()
                    idle = _IDLE_FOR_EACH_BUSY * (time.monotonic() - began)
                    pause = min(max(_TICK_SECONDS, idle), _LONGEST_TICK_SECONDS)
                    continue
                answer.set_result(task(exercise))
                if not self._lasting:
                    return
        except Exception as error:
            (answer if answer and not answer.done() else self._tasks.get()[1]).set_exception(error)
            while self._lasting:
                self._tasks.get()[1].set_exception(error)


def pace(move: Callable[[int], object], block: int, touch: Callable[[], object]) -> Pace:
    """`move` moves so many blocks, and `touch` is the smallest round trip. Both figures are medians."""
    count = 1
    while count < _MOST_BLOCKS and min(_timed(partial(move, count)) for _ in range(2)) < _ROUND_SECONDS:
        count *= 2
    return Pace(count * block / _typical(partial(move, count)), _typical(touch))


def _typical(action: Callable[[], object]) -> float:
    times, end = list[float](), time.monotonic() + _MEASURE_SECONDS
    while len(times) < _FEWEST_ROUNDS or time.monotonic() < end:
        times.append(_timed(action))
    return median(times)


def _timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
