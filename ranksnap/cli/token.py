"""`ranksnap token`."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from ranksnap.cli import options
from ranksnap.cli.options import AsJson
from ranksnap.cli.output import answer, answer_in_table
from ranksnap.cli.session import session
from ranksnap.model.errors import BadUsage

app = typer.Typer(help="Make, list and revoke the API's tokens. Needs an admin's token.")

_Name = Annotated[str, typer.Argument(metavar="NAME")]
_NEEDS = {
    "owner": "an owner as `ranksnap ls` shows it",
    "namespace": "the name of a Kubernetes namespace",
    "prefix": "the beginning of a job's name, with no wildcard",
}


@app.command()
def create(
    name: _Name,
    role: Literal["reader", "operator", "admin"] = "reader",
    owner: Annotated[str | None, typer.Option(metavar="USER", help="Only for this owner's jobs.")] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only for the pods of this Kubernetes namespace.")
    ] = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only for jobs whose names begin so.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="TIME", help="After this long, such as 30d; or at this date.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a new token, this once. Its name is the actor of all that is done with it."""
    from ranksnap.model.access import Scope

    limits = {"owner": owner, "namespace": namespace, "prefix": prefix}
    for limit, value in limits.items():
        try:
            Scope.model_validate({limit: value})
        except ValueError:
            raise BadUsage(
                f"--{limit} needs {_NEEDS[limit]}, not {str(value)[:40]!r}. No token was made."
            ) from None
    scope = Scope.model_validate(limits | {"expires": options.moment(expires, "--expires", ahead=True)})
    with session() as api:
        token = api.create_token(name, role, scope)
    answer(as_json, token, token.secret)


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the tokens that were made here, and have not been revoked."""
    with session() as api:
        tokens = api.tokens()
    now = datetime.now(UTC)
    rows = (
        (t.name, t.role, t.created, t.limits or "all", "expired" if t.has_expired(now) else t.expires)
        for t in tokens
    )
    answer_in_table(as_json, tokens, ("NAME", "ROLE", "CREATED", "JOBS", "EXPIRES"), rows)


@app.command()
def revoke(name: _Name, as_json: AsJson = False) -> None:
    """End a token at once, on all servers."""
    with session() as api:
        api.revoke_token(name)
    answer(as_json, {"revoked": name}, f"Revoked token {name}")
