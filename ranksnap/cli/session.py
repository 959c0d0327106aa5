"""A command's connection to the server, and its patience with outages."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from typer._click.globals import get_current_context

from ranksnap.cli import configuration
from ranksnap.cli.output import say
from ranksnap.model.errors import BadUsage, RanksnapError

if TYPE_CHECKING:
    from ranksnap.api.client import Client

_PATIENCE_SECONDS = 120


@contextmanager
def session() -> Iterator["Client"]:
    """Inside it, a request that does not validate is the user's mistake."""
    # Only now, since help and completion load every command's module.
    from pydantic import ValidationError

    from ranksnap import telemetry
    from ranksnap.api.client import Client
    from ranksnap.cli import tickets

    found = configuration.load()
    url, token, renew = found.api, found.token, None
    if not token and (issued := tickets.ask()):
        token, renew = issued["secret"], tickets.renew
        url = url if "api" in found.model_fields_set else issued["api"] or url
    with (
        telemetry.command_span(get_current_context().command_path) as headers,
        Client(url, token, headers, renew) as api,
    ):
        try:
            yield api
        except ValidationError as error:
            first = error.errors()[0]
            field = str(first["loc"][0]).replace("_", " ") if first["loc"] else "input"
            raise BadUsage(f"bad {field}: {first['msg'].removeprefix('Value error, ')}") from None


class Outage:
    def __init__(self) -> None:
        self._since: float | None = None

    def endure(self, error: RanksnapError, quietly: bool = False) -> bool:
        """Wait a moment. False once it has gone on for too long."""
        if self._since is None:
            self._since = time.monotonic()
            if not quietly:
                say(f"{str(error).partition('. ')[0].rstrip('.')}. Waiting for it to come back.")
        time.sleep(0.5)
        return time.monotonic() - self._since < _PATIENCE_SECONDS

    def end(self) -> None:
        self._since = None
