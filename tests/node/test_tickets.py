"""What an agent will say for its callers, and do on their word alone."""

import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from ranksnap.model.access import secret_digest
from ranksnap.model.errors import Refused
from ranksnap.model.host import Owner
from ranksnap.node.agent.agent import Agent
from ranksnap.node.agent.tickets import Tickets
from ranksnap.node.linux.caller import identify
from ranksnap.settings import Settings


@pytest.fixture
def caller():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        return identify(ours).replace(uid=4321, gid=4321, groups=(5,))


async def test_a_ticket_serves_one_user_until_a_server_refuses_it(caller):
    tickets = Tickets("n1", uplink := AsyncMock())
    first = await tickets.secret_for(caller, "")
    visitor, digest = uplink.vouch.call_args.args
    assert (visitor.user, visitor.groups, digest) == (caller.user, (5, 4321), secret_digest(first))
    assert await tickets.secret_for(caller, "another") == first
    others = (caller.replace(uid=4322), caller.replace(groups=()))
    assert first not in [await tickets.secret_for(other, "") for other in others]
    assert await tickets.secret_for(caller, first) != first


async def test_a_container_gets_no_ticket_as_the_user_of_its_number_or_as_any_other(caller):
    with pytest.raises(Refused, match="containers of user 4321 look alike"):
        await Tickets("n1", AsyncMock()).secret_for(caller.replace(container=True), "")


@pytest.mark.parametrize(
    ("remote_launch", "owner", "words"),
    [
        (False, Owner(uid=1, gid=1), "remote_launch off"),
        (True, Owner(uid=1, gid=1, groups=(5, 6)), "ran in group 6"),
        (True, None, "did not note its groups"),
    ],
)
def test_a_user_gains_neither_a_closed_node_nor_a_lost_group_by_a_restore(remote_launch, owner, words):
    agent = Agent(Settings(remote_launch=remote_launch), AsyncMock())
    with pytest.raises(Refused, match=words):
        agent.demand_visitor_may((1, 5), SimpleNamespace(owner=owner))
