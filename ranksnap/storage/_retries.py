"""Which failures of a store pass by themselves, and how long a request waits for that."""

import asyncio
import errno
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from ranksnap.model.errors import StepError, Unavailable

log = logging.getLogger(__name__)
_T = TypeVar("_T")

PATIENT_SECONDS = 300.0
"""For each request of a transfer or a commit. A bucket that throttles takes minutes to scale."""
BRIEF_SECONDS = 2.0
"""For all else, since a paused job or a user may be waiting."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_patient = ContextVar("patient", default=False)

_PASSING_ERRNOS = (
    *(errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ECONNRESET, errno.ECONNABORTED, errno.EHOSTDOWN, errno.EHOSTUNREACH),
)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Away(Unavailable):
    """The store throttles, or cannot be reached. Other kinds of `Unavailable` need somebody to act."""


def passes(error: Exception) -> bool:
    """obstore has one class for nearly all failures, so only its text tells them apart."""
    text = str(error)
    if status := re.search(r"status code: (\d{3})", text):
        return int(status[1]) in _PASSING_STATUSES or "<Code>RequestTimeout</Code>" in text
    if "HTTP error" in text:
        return "InvalidCertificate" not in text
    number = re.search(r"\(os error (\d+)\)", text)
    return (int(number[1]) if number else getattr(error, "errno", None)) in _PASSING_ERRNOS


@contextmanager
def patience(patient: bool = True) -> Iterator[None]:
    """For the requests of this block, and of the tasks that it starts."""
    token = _patient.set(patient)
    try:
        yield
    finally:
        _patient.reset(token)


async def retried(request: Callable[[], Awaitable[_T]]) -> _T:
    """Patience that has run out is a `StepError`, or the workflow's own tries would multiply it."""
    patient, began, pause = _patient.get(), time.monotonic(), _FIRST_PAUSE
    most = PATIENT_SECONDS if patient else BRIEF_SECONDS
    while True:
        try:
            return await request()
        except Away as error:
            if (left := began + most - time.monotonic()) <= 0:
                kind = StepError if patient else Unavailable
                raise kind(f"{error}. It was tried for {most:g} s.") from error
            if pause < _LONGEST_PAUSE <= 2 * pause:
                log.warning("still trying: %s", error)
        await asyncio.sleep(min(random.uniform(0, pause), left))
        pause = min(2 * pause, _LONGEST_PAUSE)
