"""The one place that keeps a limited caller to its own jobs. `confine` runs before every route.

A route whose path names a job, an operation or a checkpoint is confined by that alone. Any other is closed
to a limited caller, unless it takes `Visible` and reads through that, or is marked `FOR_ALL`.
"""

from contextlib import suppress
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.dependencies.models import Dependant

from ranksnap.api.access import HEALTH, described
from ranksnap.ledger.view import View
from ranksnap.model.errors import BadUsage
from ranksnap.model.names import check_job, is_operation_id


async def _view(request: Request) -> View:
    view: View = request.state.view
    return view


async def _tells_of_no_job() -> None:
    pass


Visible = Annotated[View, Depends(_view)]
FOR_ALL = Depends(_tells_of_no_job)


async def confine(request: Request) -> None:
    """It also replaces `{job}` with the name under which the ledger has the job that is meant."""
    route, given = request.scope["route"], request.path_params
    if route.path == HEALTH:
        return
    view = request.state.view = View(request.app.state.backend.ledger, request.state.token)
    # A name or an id that is malformed is left for the route to refuse.
    match route.path.split("/")[2:4]:
        case ["jobs", "{job}"]:
            with suppress(BadUsage):
                meant = await view.name(check_job(given["job"]), await _checkpoint_in(request))
                given["job"] = request.state.job = meant
        case _ if not view.caller.limited:
            pass
        case ["operations", "{id}"]:
            if is_operation_id(given["id"]):
                await view.demand_operation(given["id"])
        case ["checkpoints", "{id}"]:
            if is_operation_id(given["id"]):
                await view.checkpoint(given["id"])
        case _ if not _is_open(route.dependant):
            raise HTTPException(
                403,
                f"this concerns the whole cluster, and {described(view.caller)}. "
                "Set RANKSNAP_TOKEN to a token that has no such limit.",
            )


async def _checkpoint_in(request: Request) -> str | None:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if is_operation_id(named := (await request.json())["checkpoint"]):
            return str(named)
    return None


def _is_open(dependant: Dependant) -> bool:
    return any(inner.call in (_view, _tells_of_no_job) for inner in dependant.dependencies)
