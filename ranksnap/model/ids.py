"""Ids of operations and workflows, and the field types that check names and ids."""

import secrets
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator

from ranksnap.model.errors import BadUsage
from ranksnap.model.names import check_job, check_name, is_operation_id


def new_operation_id() -> str:
    return f"op-{secrets.token_hex(8)}"


def workflow_id(job: str, operation: str) -> str:
    return f"{job}/{operation}"


def criu_log_key(operation: str, node: str, step: str) -> str:
    """In the store."""
    return f"criu/{operation}/{node}/{step}.log"


def _valid(check: Callable[[str], str]) -> AfterValidator:
    def validate(name: str) -> str:
        try:
            return check(name)
        except BadUsage as error:
            raise ValueError(str(error)) from None

    return AfterValidator(validate)


def _check_place(place: str) -> str:
    return "/".join(map(check_name, place.split("/", 1)))


def _valid_operation_id(text: str) -> str:
    if not is_operation_id(text):
        raise ValueError("an operation's id is 'op-' and 16 lower-case hexadecimal digits")
    return text


Name = Annotated[str, _valid(check_name)]
JobName = Annotated[str, _valid(check_job)]
"""Of a job that exists, and so may have `@OWNER` after it."""
Place = Annotated[str, _valid(_check_place)]
OperationId = Annotated[str, AfterValidator(_valid_operation_id)]
