"""Tickets, with which the node's users call the API about their own jobs."""

import secrets
import time

from ranksnap.model.access import TICKET_PREFIX, TICKET_SECONDS, Visitor, secret_digest
from ranksnap.model.errors import Refused
from ranksnap.model.pod import CONTAINER
from ranksnap.node.agent.uplink import Uplink
from ranksnap.node.linux.caller import Caller

_REUSE_SECONDS = TICKET_SECONDS / 2


class Tickets:
    def __init__(self, node: str, uplink: Uplink) -> None:
        self._node = node
        self._uplink = uplink
        self._issued: dict[Visitor, tuple[str, float]] = {}

    async def secret_for(self, caller: Caller, refused: str) -> str:
        """Each is a workflow, so a recent one is given again, unless it is the one that a server refused."""
        if caller.user.startswith(CONTAINER):
            # Any user can make a container of their own number, and so pass for every other that has it.
            raise Refused(f"all containers of user {caller.uid} look alike, so none gets a ticket.")
        groups = None if caller.is_root else tuple(sorted({caller.gid, *caller.groups}))
        visitor, now = Visitor(user=caller.user, node=self._node, groups=groups), time.monotonic()
        self._issued = {who: held for who, held in self._issued.items() if now - held[1] < _REUSE_SECONDS}
        if (held := self._issued.get(visitor)) and held[0] != refused:
            return held[0]
        secret = TICKET_PREFIX + secrets.token_urlsafe(32)
        await self._uplink.vouch(visitor, secret_digest(secret))
        self._issued[visitor] = secret, now
        return secret
