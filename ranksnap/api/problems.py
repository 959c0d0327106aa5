"""Errors as `application/problem+json`, and the record of requests that were turned away."""

import contextlib
import json
import time
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ranksnap import telemetry
from ranksnap.api.schemas import PROBLEM, STATUSES, Problem
from ranksnap.ledger import Ledger
from ranksnap.model.errors import NotFound, RanksnapError
from ranksnap.model.events import ACCESS_STREAM, NewEvent, RequestDenied
from ranksnap.recovery.guard import BEHIND, REMEDY, Guard

_MAX_QUOTED = 300
_ANONYMOUS_PER_MINUTE = 60


def describe(error: Exception) -> Problem:
    if isinstance(error, HTTPException):
        status, detail = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, e['loc']))[:80]}: {e['msg']}" for e in error.errors()[:5])
        status, detail = 422, "; ".join(faults).replace("Value error, ", "")
    elif isinstance(error, RanksnapError):
        status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 500)
        detail = str(error)
    else:
        status, detail = 500, f"the server failed with {type(error).__name__}. Its log says where."
    detail = detail.encode(errors="backslashreplace").decode()
    return Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)


class Problems:
    def __init__(self, ledger: Ledger, guard: Guard) -> None:
        self._ledger = ledger
        self._guard = guard
        self._minute = 0
        self._anonymous = 0

    async def respond(self, request: Request, error: Exception) -> Response:
        problem = describe(error)
        if isinstance(error, NotFound) and self._guard.was_behind:
            problem = problem.replace(detail=f"{problem.detail} But {BEHIND}. {REMEDY}")
        if problem.status in (401, 403) or (problem.status < 500 and request.method != "GET"):
            await self._record(request, problem)
        headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
        if problem.status == 503:
            headers["Retry-After"] = "2"
        return Response(json.dumps(problem.model_dump()), problem.status, headers, PROBLEM)

    async def _record(self, request: Request, problem: Problem) -> None:
        caller = getattr(request.state, "token", None)
        if caller is None and not self._has_room_for_anonymous():
            return
        denied = RequestDenied(
            method=request.method[:_MAX_QUOTED],
            path=request.scope["path"][:_MAX_QUOTED],
            status=problem.status,
            reason=problem.detail[:_MAX_QUOTED],
            client=request.client.host if request.client else None,
        )
        job, actor = ACCESS_STREAM, caller.name if caller else "(anonymous)"
        # Only a job that the caller reaches, so that nobody can write into another's history.
        job = getattr(request.state, "job", job)
        with contextlib.suppress(RanksnapError):
            await self._ledger.append([NewEvent.now(job, denied, actor, telemetry.trace_id())])

    def _has_room_for_anonymous(self) -> bool:
        """The log can never shrink, so someone with no token must not be able to fill it."""
        minute = int(time.monotonic() // 60)
        self._minute, self._anonymous = minute, (self._anonymous if minute == self._minute else 0) + 1
        return self._anonymous <= _ANONYMOUS_PER_MINUTE
