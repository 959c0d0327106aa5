"""How a command with no token gets a ticket from its node's agent."""

import json
from contextlib import suppress
from typing import cast

from ranksnap import paths
from ranksnap.model.errors import Refused, Unavailable
from ranksnap.node.linux import wire
from ranksnap.node.state.run_protocol import Issued, TicketRequest

_ANSWER_SECONDS = 30
_OR_TOKEN = "set RANKSNAP_TOKEN to a token that an admin made"


def ask(refused: str = "") -> Issued | None:
    """None where there is no agent to ask."""
    try:
        agent = wire.connect(paths.agent_socket())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except OSError as error:
        raise Unavailable(
            f"no agent answers at {paths.agent_socket()} ({error.strerror}), so nothing says who you are. "
            f"Have the agent started, or {_OR_TOKEN}."
        ) from None
    with agent:
        agent.settimeout(_ANSWER_SECONDS)
        with suppress(ConnectionError):  # a refusal can come before the request is sent
            wire.send(agent, json.dumps(TicketRequest(refused=refused)).encode(), wire.TICKET)
        try:
            frame = wire.receive(agent)
        except TimeoutError:
            frame = None
    if frame is None:
        raise Unavailable(f"the agent at {paths.agent_socket()} did not answer. Try again, or {_OR_TOKEN}.")
    if "secret" in (answer := frame.json()):
        return cast(Issued, answer)
    if "passing" not in answer:
        answer["error"] = "it is of a release that cannot"
    kind, way_out = (
        (Unavailable, "Nothing was done") if answer.get("passing") else (Refused, f"Instead, {_OR_TOKEN}")
    )
    raise kind(f"the agent cannot vouch for you: {answer['error'].rstrip('.')}. {way_out}.")


def renew(refused: str) -> str:
    issued = ask(refused)
    return issued["secret"] if issued else refused
