"""Who is calling, and whether they may."""

import hmac
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ranksnap.api.backend import Backend
from ranksnap.api.problems import Problems
from ranksnap.api.schemas import MAX_BODY_BYTES
from ranksnap.api.tickets import Tickets
from ranksnap.model.access import TICKET_PREFIX, Role, Ticket, Token, secret_digest
from ranksnap.model.errors import RanksnapError

HEALTH = "/v1/health"
ADMIN = "admin"
"""The name of the token in the server's own settings."""

_BEARER = HTTPBearer(auto_error=False)


class Gate:
    """Stands before all routes, so that none can forget the token and no stranger's body is read."""

    def __init__(self, app: ASGIApp, backend: Backend, problems: Problems) -> None:
        self._app = app
        self._backend = backend
        self._problems = problems
        self._tickets = Tickets(backend.temporal)
        self._admin = Token(name=ADMIN, role="admin", created=datetime.now(UTC))
        self._admin_digest = secret_digest(backend.settings.token) if backend.settings.token else ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == HEALTH:
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            request.state.token = await self._identify(request)
            unread: list[Message] = [{"type": "http.request", "body": await _body(request)}]
        except (HTTPException, RanksnapError) as error:
            response = await self._problems.respond(request, error)
            return await response(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    async def _identify(self, request: Request) -> Token:
        if not (given := await _BEARER(request)):
            raise _unknown(
                "the request has no bearer token. Run the command on a node, where your own jobs need none, "
                "or set RANKSNAP_TOKEN to one that an admin made."
            )
        secret = given.credentials
        if hmac.compare_digest(secret_digest(secret), self._admin_digest):
            return self._admin
        if secret.startswith(TICKET_PREFIX):
            if (ticket := await self._tickets.find(secret)) and not ticket.has_expired(datetime.now(UTC)):
                return ticket
            raise _unknown(
                "the ticket from your node's agent is unknown or has expired. Check that RANKSNAP_API is the "
                "server of this node's cluster, and that its clock agrees with Temporal's."
            )
        if not (token := await self._backend.ledger.tokens.find(secret)):
            raise _unknown("the token is unknown or revoked. Set RANKSNAP_TOKEN to one that an admin made.")
        if token.has_expired(datetime.now(UTC)):
            raise _unknown(
                f"the token {token.name} expired at {token.expires:%Y-%m-%d %H:%M:%S %Z}. "
                "Set RANKSNAP_TOKEN to a new one, which an admin can make."
            )
        return token


def _unknown(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def described(caller: Token) -> str:
    """Of one that has limits."""
    if isinstance(caller, Ticket):
        return f"with no token you reach only the jobs of {caller.name}"
    return f"the token {caller.name} is limited to {caller.limits}"


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the request's body is larger than {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _needs(role: Role) -> Any:
    async def actor(request: Request, _: Annotated[object, Depends(_BEARER)]) -> str:
        token: Token = request.state.token
        if not token.allows(role):
            held = (
                described(token) if isinstance(token, Ticket) else f"the token {token.name} has {token.role}"
            )
            raise HTTPException(
                403, f"this needs the role {role}, and {held}. Set RANKSNAP_TOKEN to a token with that role."
            )
        return token.name

    return Depends(actor)


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


Reader = Annotated[str, _needs("reader")]
Operator = Annotated[str, _needs("operator")]
Admin = Annotated[str, _needs("admin")]
Served = Annotated[Backend, Depends(_backend)]
