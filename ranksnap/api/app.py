"""The ASGI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ranksnap.api import (
    import_routes,
    node_routes,
    recovery_routes,
    replica_routes,
    retention,
    routes,
    trial_routes,
)
from ranksnap.api.access import HEALTH, Gate
from ranksnap.api.backend import Backend
from ranksnap.api.problems import Problems
from ranksnap.api.schemas import PROBLEM, Problem
from ranksnap.api.scope import confine
from ranksnap.model.errors import RanksnapError


def create_app(backend: Backend) -> FastAPI:
    problem = {"description": "A problem", "content": {PROBLEM: {"schema": Problem.model_json_schema()}}}
    app = FastAPI(
        title="ranksnap",
        version=version("ranksnap"),
        dependencies=[Depends(confine)],
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": problem, "5XX": problem},
        generate_unique_id_function=lambda route: route.name,
        telemetry={
            "operation_spans": False,
            "auto_configure": False,
            "exclude": lambda scope: scope.get("path") in (HEALTH, routes.METRICS),
        },
    )
    app.state.backend = backend
    for router in (
        routes.router,
        replica_routes.router,
        retention.router,
        node_routes.router,
        recovery_routes.router,
        trial_routes.router,
        import_routes.router,
        routes.unversioned,
    ):
        app.include_router(router)
    problems = Problems(backend.ledger, backend.guard)
    app.add_middleware(Gate, backend=backend, problems=problems)
    for kind in (RanksnapError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, problems.respond)
    return app
