"""Ids of operations and workflows, and the field types that check names and ids."""

import secrets
from typing import Annotated

from pydantic import AfterValidator

from ranksnap.model.errors import BadUsage
from ranksnap.model.names import check_name, is_operation_id


def new_operation_id() -> str:
    return f"op-{secrets.token_hex(8)}"


def workflow_id(job: str, operation: str) -> str:
    return f"{job}/{operation}"


def criu_log_key(operation: str, node: str, step: str) -> str:
    """In the store."""
    return f"criu/{operation}/{node}/{step}.log"


def _valid_name(name: str) -> str:
    try:
        return check_name(name)
    except BadUsage as error:
        raise ValueError(str(error)) from None


def _valid_place(place: str) -> str:
    return "/".join(map(_valid_name, place.split("/", 1)))


def _valid_operation_id(text: str) -> str:
    if not is_operation_id(text):
        raise ValueError("an operation's id is 'op-' and 16 lower-case hexadecimal digits")
    return text


Name = Annotated[str, AfterValidator(_valid_name)]
Place = Annotated[str, AfterValidator(_valid_place)]
OperationId = Annotated[str, AfterValidator(_valid_operation_id)]
