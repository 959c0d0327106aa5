"""Reading what any Temporal client may have sent as an operation's request.

Records pass over unknown fields, so that releases can mix. Here that would turn `"Stop": true` into a
checkpoint that does not stop, so every part that would not be obeyed is named instead.
"""

import difflib
from collections.abc import Iterator, Mapping

from pydantic import ValidationError

from ranksnap.model.errors import BadUsage
from ranksnap.model.operation import OperationRequest

_MOST_NAMED = 5
_SAVING, _PLACING = ("checkpoint", "migrate"), ("restore", "verify", "migrate")
_HEEDED_BY = {
    "stop": _SAVING,
    "dry_run": _SAVING,
    "max_pause_seconds": _SAVING,
    "checkpoint": ("restore", "verify"),
    "node_map": _PLACING,
    "gpu_map": _PLACING,
    "replica": ("restore",),
    "force": ("kill",),
}


def read(sent: object, workflow: str) -> tuple[OperationRequest, str | None]:
    """The request, and why it must be refused, if it must. `BadUsage` if it is no request at all."""
    if not isinstance(sent, Mapping):
        raise BadUsage(_refusal(workflow, ["its one argument must be an object with id, kind and job"]))
    unknown = list(_unknown(sent))
    try:
        request = OperationRequest.model_validate(sent)
    except ValidationError as error:
        faults = [": ".join([*map(str, e["loc"][:1]), e["msg"]]) for e in error.errors()]
        raise BadUsage(_refusal(workflow, [*unknown, *faults]).replace("Value error, ", "")) from None
    faults = [*unknown, *_unheeded(request, workflow)]
    return request, _refusal(workflow, faults) if faults else None


def _unknown(sent: Mapping[str, object]) -> Iterator[str]:
    """A later release sends every field, and its new ones are empty unless they were asked for."""
    known = OperationRequest.model_fields
    from_later_release = known.keys() <= sent.keys()
    for field, value in sent.items():
        if field not in known and (value or not from_later_release):
            meant = difflib.get_close_matches(field[:40].lower(), known, n=1)
            yield f"there is no field {field[:40]!r}" + (f" (did you mean {meant[0]!r}?)" if meant else "")


def _unheeded(request: OperationRequest, workflow: str) -> Iterator[str]:
    if request.kind != workflow:
        yield f"its kind is {request.kind!r}, which is another workflow"
    for field, kinds in _HEEDED_BY.items():
        if getattr(request, field) and workflow not in kinds:
            yield f"{field!r} is only for {' or '.join(kinds)}"


def _refusal(workflow: str, faults: list[str]) -> str:
    return (
        f"the request to the workflow {workflow} is wrong: {'; '.join(faults[:_MOST_NAMED])}. "
        "The job was not touched. Send it again with a new id; docs/api.md lists the fields."
    )
