"""A typed client. It raises the errors of `ranksnap.model.errors`."""

import ssl
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Self, TypeVar

import httpx
from pydantic import TypeAdapter, ValidationError

from ranksnap.api import schemas
from ranksnap.api.schemas import LinkedOperation, Problem
from ranksnap.model.access import IssuedToken, Role, Scope, Token
from ranksnap.model.audit import Descent, EventFilter, GpuLock, Page, Rebuilt, Verification
from ranksnap.model.errors import BadUsage, InDoubt, NotFound, RanksnapError, Refused, Unavailable
from ranksnap.model.events import Event
from ranksnap.model.imports import Import
from ranksnap.model.job import Job, LogTail, NodeLog
from ranksnap.model.names import check_job, check_name, is_operation_id
from ranksnap.model.nodes import NodeReport
from ranksnap.model.record import Record
from ranksnap.model.recovery import Recovery, RecoveryOrder
from ranksnap.model.retention import JobPolicy, NewPin, NewPolicy, Plan, Policy, Retained, StoredCheckpoint
from ranksnap.model.trial import Trial
from ranksnap.model.usage import Usage

_T = TypeVar("_T")
_ERRORS = {status: kind for kind, status in schemas.STATUSES.items()} | {400: BadUsage, 413: BadUsage}
_CONNECT_SECONDS = 8
_ANSWER_SECONDS = 20
_NODE_SECONDS = 120
_WHOLE_LOG_SECONDS = 3600
_ADMISSION_SECONDS = 120
_PAGE = 200


class _Renewing(httpx.Auth):
    """A request that was refused for its credentials has done nothing, and so can be sent again."""

    def __init__(self, secret: str, renew: Callable[[str], str]) -> None:
        self._secret = secret
        self._renew = renew

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        request.headers["Authorization"] = f"Bearer {self._secret}"
        if (yield request).status_code == httpx.codes.UNAUTHORIZED:
            self._secret = self._renew(self._secret)
            request.headers["Authorization"] = f"Bearer {self._secret}"
            yield request


class Client:
    """Calls that start an operation return at once. A `key` makes such a call safe to repeat."""

    def __init__(
        self,
        url: str,
        token: str | None,
        headers: Mapping[str, str] | None = None,
        renew: Callable[[str], str] | None = None,
    ) -> None:
        """`renew` is given a token that the server no longer takes, and returns the next."""
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise BadUsage("RANKSNAP_TOKEN holds characters that no token has")
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise BadUsage(f"RANKSNAP_API must be a URL such as http://127.0.0.1:7480, not {url!r}")
        self._url = url
        self._started: deque[str] = deque(maxlen=1000)
        self._http = httpx.Client(
            base_url=f"{url.rstrip('/')}/v1",
            headers={**(headers or {}), **({"Authorization": f"Bearer {token}"} if token else {})},
            # Reading the system's certificates takes longer than most commands.
            verify=ssl.create_default_context() if base.scheme == "https" else False,
            auth=_Renewing(token, renew) if renew else None,
            trust_env=False,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def checkpoint(
        self, job: str, body: schemas.NewCheckpoint | None = None, key: str | None = None
    ) -> LinkedOperation:
        return self._start(job, "checkpoints", body, key)

    def restore(
        self, job: str, body: schemas.NewRestore | None = None, key: str | None = None
    ) -> LinkedOperation:
        return self._start(job, "restores", body, key)

    def replicate(self, job: str, body: schemas.NewReplica, key: str | None = None) -> LinkedOperation:
        """The operation is a restore of the new job."""
        return self._start(job, "replicas", body, key)

    def verify_checkpoint(
        self, job: str, body: schemas.NewVerification | None = None, key: str | None = None
    ) -> LinkedOperation:
        return self._start(job, "verifications", body, key)

    def migrate(self, job: str, body: schemas.NewMigration, key: str | None = None) -> LinkedOperation:
        return self._start(job, "migrations", body, key)

    def kill(self, job: str, body: schemas.NewKill | None = None, key: str | None = None) -> LinkedOperation:
        return self._start(job, "kills", body, key)

    def cancel(self, id: str) -> LinkedOperation:
        return self._call(LinkedOperation, "POST", f"/operations/{_id(id)}/cancellation")

    def progress(self, id: str) -> Iterator[LinkedOperation]:
        """The operation, at each change and about twice a second in between. The last one has ended."""
        operation, name = None, ""
        with self._request("GET", f"/operations/{_id(id)}/progress") as response:
            for line in _lines(response):
                field, _, value = line.partition(b": ")
                if field == b"event":
                    name = value.decode()
                elif field == b"data" and name == "problem":
                    raise Unavailable(Problem.model_validate_json(value).detail)
                elif field == b"data" and name == "operation":
                    operation = LinkedOperation.model_validate_json(value)
                elif not line and operation:
                    yield operation
        if operation is None or operation.state == "running":
            raise Unavailable(f"the ranksnap server at {self._url} stopped in mid-answer.")

    def wait(self, id: str) -> LinkedOperation:
        """Until it ends. One that this client has started need not have reached the ledger yet."""
        deadline = time.monotonic() + _ADMISSION_SECONDS
        while True:
            try:
                return deque(self.progress(id), maxlen=1).pop()
            except NotFound:
                if id not in self._started:
                    raise
            if time.monotonic() > deadline:
                raise InDoubt(f"no server has taken up {id} yet. It may still run: see `ranksnap show {id}`.")
            time.sleep(0.5)

    def job(self, name: str, at: datetime | None = None) -> Job:
        return self._call(Job, "GET", _job_path(name), query={"at": at and at.isoformat()})

    def logs(self, job: str) -> list[NodeLog]:
        return self._call(list[NodeLog], "GET", f"{_job_path(job)}/logs", seconds=_NODE_SECONDS)

    def log_tail(self, job: str, after: Mapping[str, str] | None = None) -> LogTail:
        """What is new since the answer that gave `after`, and at first all."""
        path, body = f"{_job_path(job)}/logs/reads", schemas.NewLogRead(after=dict(after or {}))
        try:
            return self._call(LogTail, "POST", path, body=body, seconds=_NODE_SECONDS)
        except InDoubt as error:  # it changes nothing
            raise Unavailable(f"the ranksnap server at {self._url} stopped answering.") from error

    def usage(self, job: str | None = None) -> Usage:
        return self._call(Usage, "GET", "/usage", query={"job": job}, seconds=_NODE_SECONDS)

    def lineage(self, job: str) -> list[Descent]:
        return self._call(list[Descent], "GET", f"{_job_path(job)}/lineage")

    def operation(self, id: str) -> LinkedOperation:
        return self._call(LinkedOperation, "GET", f"/operations/{_id(id)}")

    def stored_checkpoint(self, id: str) -> StoredCheckpoint:
        return self._call(StoredCheckpoint, "GET", f"/checkpoints/{_id(id)}")

    def remove_checkpoint(self, id: str) -> StoredCheckpoint:
        return self._call(StoredCheckpoint, "DELETE", f"/checkpoints/{_id(id)}", seconds=_NODE_SECONDS)

    def criu_logs(self, operation: str) -> list[NodeLog]:
        return self._call(list[NodeLog], "GET", f"/operations/{_id(operation)}/logs", seconds=_NODE_SECONDS)

    def pin(self, checkpoint: str, label: str = "") -> StoredCheckpoint:
        return self._call(
            StoredCheckpoint, "PUT", f"/checkpoints/{_id(checkpoint)}/pin", body=NewPin(label=label)
        )

    def unpin(self, checkpoint: str) -> StoredCheckpoint:
        return self._call(StoredCheckpoint, "DELETE", f"/checkpoints/{_id(checkpoint)}/pin")

    def set_policy(self, job: str | None, policy: NewPolicy) -> Policy:
        """With no job, the default."""
        path = "/retention/default" if job is None else f"{_job_path(job)}/retention"
        return self._call(Policy, "PUT", path, body=policy)

    def unset_policy(self, job: str) -> Policy:
        """Returns the default, which then applies."""
        return self._call(Policy, "DELETE", f"{_job_path(job)}/retention")

    def default_policy(self) -> Policy:
        return self._call(Policy, "GET", "/retention/default")

    def policies(self) -> Iterator[JobPolicy]:
        return self._pages(Page[JobPolicy], "/retention/policies", {})

    def retention_plan(self, job: str) -> Plan:
        return self._call(Plan, "GET", f"{_job_path(job)}/retention", seconds=_WHOLE_LOG_SECONDS)

    def run_retention(self, job: str) -> Retained:
        return self._call(Retained, "POST", f"{_job_path(job)}/retention/runs", seconds=_WHOLE_LOG_SECONDS)

    def jobs(self, live: bool = False) -> Iterator[Job]:
        """With `live`, only those that are joining or running."""
        found = self._pages(Page[Job], "/jobs", {"live": live or None})
        return (job for job in found if job.live or not live)  # an older server gives all

    def operations(self, job: str | None = None, state: str | None = None) -> Iterator[LinkedOperation]:
        return self._pages(Page[LinkedOperation], "/operations", {"job": job, "state": state})

    def checkpoints(self, job: str | None = None) -> Iterator[StoredCheckpoint]:
        return self._pages(Page[StoredCheckpoint], "/checkpoints", {"job": job})

    def events(self, wanted: EventFilter | None = None, after: int = 0) -> Iterator[Event]:
        conditions = wanted.model_dump(mode="json") if wanted else {}
        return self._pages(Page[Event], "/audit/events", conditions | {"cursor": after})

    def gpu_locks(self, job: str | None = None, held: bool = False) -> Iterator[GpuLock]:
        return self._pages(Page[GpuLock], "/audit/gpu-locks", {"job": job, "held": held})

    def verify(self, head: str | None = None) -> Verification:
        path = "/audit/verification"
        return self._call(Verification, "GET", path, query={"head": head}, seconds=_WHOLE_LOG_SECONDS)

    def rebuild(self) -> Rebuilt:
        return self._call(Rebuilt, "POST", "/audit/rebuilds", seconds=_WHOLE_LOG_SECONDS)

    def begin_import(self, body: schemas.NewImport) -> Import:
        return self._call(Import, "POST", "/imports", body=body, seconds=_NODE_SECONDS)

    def commit_import(self, id: str, body: schemas.StagedImport) -> StoredCheckpoint:
        path = f"/imports/{_id(id)}/commit"
        return self._call(StoredCheckpoint, "POST", path, body=body, seconds=_WHOLE_LOG_SECONDS)

    def preview_recovery(self, order: RecoveryOrder | None = None) -> Recovery:
        return self._call(Recovery, "POST", "/recovery/previews", body=order, seconds=_WHOLE_LOG_SECONDS)

    def recover(self, order: RecoveryOrder | None = None) -> Recovery:
        return self._call(Recovery, "POST", "/recovery/runs", body=order, seconds=_WHOLE_LOG_SECONDS)

    def nodes(self) -> list[NodeReport]:
        return self._call(list[NodeReport], "GET", "/nodes", seconds=_NODE_SECONDS)

    def forget_node(self, name: str) -> None:
        with self._request("DELETE", f"/nodes/{check_name(name, 'node name')}"):
            pass

    def start_trial(self, body: schemas.NewTrial) -> Trial:
        return self._call(Trial, "POST", "/trials", body=body)

    def trial(self, name: str) -> Trial:
        return self._call(Trial, "GET", f"/trials/{check_name(name)}")

    def cancel_trial(self, name: str) -> Trial:
        return self._call(Trial, "POST", f"/trials/{check_name(name)}/cancellation")

    def tokens(self) -> list[Token]:
        return self._call(list[Token], "GET", "/tokens")

    def caller(self) -> Token:
        return self._call(Token, "GET", "/caller")

    def create_token(self, name: str, role: Role, scope: Scope | None = None) -> IssuedToken:
        body = schemas.NewToken(name=check_name(name), role=role, **(scope or Scope()).scope())
        return self._call(IssuedToken, "POST", "/tokens", body=body)

    def revoke_token(self, name: str) -> None:
        with self._request("DELETE", f"/tokens/{check_name(name)}"):
            pass

    def _start(self, job: str, collection: str, body: Record | None, key: str | None) -> LinkedOperation:
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise BadUsage("an idempotency key is printable ASCII, with no space at either end")
        path, headers = f"{_job_path(job)}/{collection}", {"Idempotency-Key": key} if key else {}
        operation = self._call(LinkedOperation, "POST", path, body=body, headers=headers)
        self._started.append(operation.id)
        return operation

    def _pages(self, kind: type[Page[_T]], path: str, query: dict[str, Any]) -> Iterator[_T]:
        while True:
            page = self._call(kind, "GET", path, query=query | {"limit": _PAGE})
            yield from page.items
            if page.next is None:
                return
            query = query | {"cursor": page.next}

    def _call(self, kind: type[_T], method: str, path: str, **options: Any) -> _T:
        with self._request(method, path, **options) as response:
            return TypeAdapter(kind).validate_json(response.read())

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Record | None = None,
        headers: Mapping[str, str] | None = None,
        seconds: float = _ANSWER_SECONDS,
    ) -> Iterator[httpx.Response]:
        server = f"the ranksnap server at {self._url}"
        try:
            with self._http.stream(
                method,
                path,
                params={name: value for name, value in (query or {}).items() if value is not None},
                json=body and body.model_dump(mode="json", exclude_defaults=True),
                headers=headers,
                timeout=httpx.Timeout(seconds, connect=_CONNECT_SECONDS),
            ) as response:
                if not response.is_success:
                    raise _error(server, response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = str(error).rpartition("] ")[2].lower() or "timed out"
            raise Unavailable(
                f"cannot reach {server}: {cause}. Run `ranksnap up`, or set RANKSNAP_API."
            ) from error
        except httpx.HTTPError as error:
            if method == "GET":
                raise Unavailable(f"{server} stopped answering.") from error
            raise InDoubt(
                f"{server} stopped answering. It may have acted on the request: "
                "see `ranksnap audit --since 5m`."
            ) from error
        except ValidationError as error:
            raise RanksnapError(
                f"cannot understand the answer from {self._url}. Check RANKSNAP_API, or upgrade ranksnap."
            ) from error


def _error(server: str, response: httpx.Response) -> RanksnapError:
    status = response.status_code
    if response.headers.get("content-type") != schemas.PROBLEM:
        return Unavailable(f"expected {server}, but something else answered {status}. Check RANKSNAP_API.")
    kind = _ERRORS.get(status, Refused if status < 500 else RanksnapError)
    return kind(Problem.model_validate_json(response.read()).detail)


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Split at newlines alone: `iter_lines` would also split at separators that JSON strings can hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def _job_path(name: str) -> str:
    return f"/jobs/{check_job(name)}"


def _id(text: str) -> str:
    if not is_operation_id(text):
        raise NotFound(
            f"there is no operation or checkpoint {text[:40]!r}. Ids look like op-0123456789abcdef."
        )
    return text
