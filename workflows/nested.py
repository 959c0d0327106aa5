"""Runs an operation from another workflow, under the id that it would have had from the API."""

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ChildWorkflowError

from ranksnap.model.ids import workflow_id
from ranksnap.model.operation import OperationRequest


def new_id() -> str:
    return f"op-{workflow.uuid4().hex[-16:]}"


async def conduct(request: OperationRequest) -> str | None:
    """Returns why it did not succeed."""
    try:
        await workflow.execute_child_workflow(
            request.kind,
            request,
            id=workflow_id(request.job, request.id),
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            static_summary=f"{request.title} of {request.job}",
        )
    except ChildWorkflowError as error:
        if isinstance(error.cause, ApplicationError):
            return f"{request.kind} {request.id} did not succeed: {error.cause.message}"
        return f"{request.kind} {request.id} was called off."
    return None
