"""The API's bearer tokens. They are events like any other, and only a secret's digest is recorded."""

import hashlib
import secrets
from datetime import UTC, datetime

from sqlalchemy import select

from ranksnap.ledger.database import Database
from ranksnap.ledger.projection import Projection
from ranksnap.ledger.tables import tokens
from ranksnap.ledger.writer import Writer
from ranksnap.model.access import IssuedToken, Role, Token
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import ACCESS_STREAM, EventBody, NewEvent, TokenCreated, TokenRevoked


def secret_digest(secret: str) -> str:
    """A fast hash is enough, since a secret that we make has 256 random bits."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()


def access_event(actor: str, body: EventBody, trace_id: str | None = None) -> NewEvent:
    key = f"access:{secrets.token_hex(16)}"
    return NewEvent(
        key=key, job=ACCESS_STREAM, time=datetime.now(UTC), actor=actor, trace_id=trace_id, body=body
    )


class Tokens:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._writer = writer
        self._database = database

    async def create(self, name: str, role: Role, actor: str) -> IssuedToken:
        def is_free(state: Projection, _: NewEvent) -> list[NewEvent]:
            if name in state.tokens:
                raise Refused(f"there is already a token named {name}. Revoke it, or choose another name.")
            return []

        secret = f"rs_{secrets.token_urlsafe(32)}"
        event = access_event(actor, TokenCreated(name=name, role=role, digest=secret_digest(secret)))
        await self._writer.record([event], is_free)
        return IssuedToken(name=name, role=role, created=event.time, secret=secret)

    async def revoke(self, name: str, actor: str) -> None:
        def exists(state: Projection, _: NewEvent) -> list[NewEvent]:
            if name not in state.tokens:
                raise NotFound(f"there is no token named {name}. `ranksnap token ls` lists them.")
            return []

        await self._writer.record([access_event(actor, TokenRevoked(name=name))], exists)

    async def find(self, secret: str) -> Token | None:
        query = select(tokens.c.document).where(tokens.c.digest == secret_digest(secret))
        async with self._database.transaction() as connection:
            document = await connection.scalar(query)
        return Token.model_validate_json(document) if document else None

    async def all(self) -> list[Token]:
        async with self._database.transaction() as connection:
            documents = await connection.scalars(select(tokens.c.document).order_by(tokens.c.name))
        return [Token.model_validate_json(document) for document in documents]
