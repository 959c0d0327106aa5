"""The API's bearer tokens. They are events like any other, and only a secret's digest is recorded."""

import secrets

from sqlalchemy import ColumnElement, select

from ranksnap.ledger.database import Database
from ranksnap.ledger.projection import Projection
from ranksnap.ledger.tables import tokens
from ranksnap.ledger.writer import Writer
from ranksnap.model.access import IssuedToken, Role, Scope, Token, secret_digest
from ranksnap.model.errors import NotFound, Refused
from ranksnap.model.events import ACCESS_STREAM, NewEvent, TokenCreated, TokenRevoked

_ALL = Scope()
_SCOPED = "scoped:"
"""Before the digest of a token with a scope, so that a server which would ignore that does not find it."""


class Tokens:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._writer = writer
        self._database = database

    async def create(self, name: str, role: Role, actor: str, scope: Scope = _ALL) -> IssuedToken:
        def is_free(state: Projection, _: NewEvent) -> None:
            if name in state.tokens:
                raise Refused(f"there is already a token named {name}. Revoke it, or choose another name.")

        secret = f"rs_{secrets.token_urlsafe(32)}"
        digest = (_SCOPED if scope.limited or scope.expires else "") + secret_digest(secret)
        body = TokenCreated(name=name, role=role, digest=digest, **scope.scope())
        event = NewEvent.now(ACCESS_STREAM, body, actor)
        await self._writer.record([event], is_free)
        return IssuedToken(name=name, role=role, created=event.time, secret=secret, **scope.scope())

    async def revoke(self, name: str, actor: str, within: Scope = _ALL) -> None:
        def exists(state: Projection, _: NewEvent) -> None:
            if name not in state.tokens or not within.includes(state.tokens[name][0]):
                raise NotFound(f"there is no token named {name}. `ranksnap token ls` lists them.")

        await self._writer.record([NewEvent.now(ACCESS_STREAM, TokenRevoked(name=name), actor)], exists)

    async def find(self, secret: str) -> Token | None:
        """It may have expired."""
        digest = secret_digest(secret)
        return next(iter(await self._where(tokens.c.digest.in_([digest, _SCOPED + digest]))), None)

    async def all(self) -> list[Token]:
        return await self._where()

    async def _where(self, *conditions: ColumnElement[bool]) -> list[Token]:
        rows = await self._database.rows(select(tokens).where(*conditions).order_by(tokens.c.name))
        return [Token.model_validate_json(row["document"]) for row in rows]
