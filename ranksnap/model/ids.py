"""Names of jobs and nodes, and ids of operations."""

import re
import secrets
from typing import Annotated

from pydantic import AfterValidator

from ranksnap.model.errors import BadUsage

MAX_NAME = 128
_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_.-]{{0,{MAX_NAME - 1}}}")
_OPERATION_ID = re.compile(r"op-[0-9a-f]{16}")


def new_operation_id() -> str:
    return f"op-{secrets.token_hex(8)}"


def is_operation_id(text: str) -> bool:
    return _OPERATION_ID.fullmatch(text) is not None


def check_name(name: str, what: str = "name") -> str:
    """Names become paths, task queues and URLs, so they are plain; and none looks like an id."""
    shown = repr(name if len(name) <= 40 else name[:40] + "...")
    if not _NAME.fullmatch(name):
        raise BadUsage(
            f"{shown} is not a valid {what}: use up to {MAX_NAME} letters, digits, '.', '_' or '-', "
            "starting with a letter or a digit"
        )
    if is_operation_id(name):
        raise BadUsage(f"{shown} is not a valid {what}: it looks like the id of an operation")
    return name


def _valid_name(name: str) -> str:
    try:
        return check_name(name)
    except BadUsage as error:
        raise ValueError(str(error)) from None


def _valid_operation_id(text: str) -> str:
    if not is_operation_id(text):
        raise ValueError("an operation's id is 'op-' and 16 lower-case hexadecimal digits")
    return text


Name = Annotated[str, AfterValidator(_valid_name)]
OperationId = Annotated[str, AfterValidator(_valid_operation_id)]
