"""`ranksnap retention`, `pin` and `unpin`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ranksnap.cli import options
from ranksnap.cli.options import AsJson, JobName
from ranksnap.cli.output import answer, answer_in_table, print_json, say, size
from ranksnap.cli.session import session
from ranksnap.model.errors import BadUsage, NotFound
from ranksnap.model.names import short

if TYPE_CHECKING:
    from ranksnap.api.client import Client

app = typer.Typer(help="Say which checkpoints are kept, and remove the others.")

_Checkpoint = Annotated[str, typer.Argument(metavar="CHECKPOINT")]
_Job = Annotated[str | None, typer.Argument(metavar="[JOB]")]


def pin(
    checkpoint: _Checkpoint,
    label: Annotated[str, typer.Option(metavar="TEXT", help="What it is kept for.")] = "",
    as_json: AsJson = False,
) -> None:
    """Keep a checkpoint from retention and from `rm`."""
    with session() as api:
        pinned = api.pin(checkpoint, label)
    answer(as_json, pinned, f"Pinned checkpoint {pinned.id} of job {pinned.job}")


def unpin(checkpoint: _Checkpoint, as_json: AsJson = False) -> None:
    """Leave a checkpoint to its job's retention policy again."""
    with session() as api:
        unpinned = api.unpin(checkpoint)
    answer(as_json, unpinned, f"Checkpoint {unpinned.id} of job {unpinned.job} is not pinned")


@app.command("set")
def set_policy(
    job: _Job = None,
    default: Annotated[
        bool, typer.Option("--default", help="For each job with no policy of its own.")
    ] = False,
    keep_last: Annotated[int | None, typer.Option(metavar="N", help="Keep the newest N.")] = None,
    keep_for: Annotated[str | None, typer.Option(metavar="TIME", help="Keep each for this long: 7d.")] = None,
    keep_all: Annotated[bool, typer.Option("--keep-all", help="Remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Replace a job's policy, or the default. A checkpoint stays if either rule keeps it."""
    from ranksnap.cli import report
    from ranksnap.model.retention import JobPolicy, NewPolicy

    if default == (job is not None):
        raise BadUsage("name one job, or give --default")
    if keep_all == (keep_last is not None or keep_for is not None):
        raise BadUsage("give --keep-last, --keep-for or both; or --keep-all alone")
    seconds = options.seconds(keep_for, "--keep-for")
    if keep_for and not keep_for[-1].isalpha():
        raise BadUsage(f"--keep-for needs a unit, such as {keep_for}h or {keep_for}d")
    with session() as api:
        policy = api.set_policy(job, NewPolicy(keep_last=keep_last, keep_seconds=seconds))
        if job:
            try:
                api.job(job)
            except NotFound:
                say(f"There is no job named {job} yet. The policy waits for one.")
    whose = f"Job {job}" if job else "The default"
    answer(as_json, JobPolicy(job=job, policy=policy), f"{whose}: {report.rules(policy)}")


@app.command()
def unset(job: JobName, as_json: AsJson = False) -> None:
    """Put a job under the default policy again."""
    from ranksnap.cli import report
    from ranksnap.model.retention import JobPolicy

    with session() as api:
        policy = api.unset_policy(job)
    answer(
        as_json, JobPolicy(job=job, policy=policy), f"Job {job} follows the default: {report.rules(policy)}"
    )


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List the default policy, and those of single jobs."""
    from ranksnap.cli import report
    from ranksnap.model.retention import JobPolicy

    with session() as api:
        found = [JobPolicy(job=None, policy=api.default_policy()), *api.policies()]
    rows = ((item.job or "(default)", report.rules(item.policy)) for item in found)
    answer_in_table(as_json, found, ("JOB", "POLICY"), rows)


@app.command()
def run(
    job: _Job = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would stay, and why.")] = False,
    as_json: AsJson = False,
) -> None:
    """Apply the policies now, to one job or to all. The server also does so by itself."""
    with session() as api:
        jobs = [job] if job is not None else _with_checkpoints(api)
        (_show_plans if dry_run else _apply)(api, jobs, as_json)


def _with_checkpoints(api: "Client") -> list[str]:
    jobs = list(api.jobs())
    shared = {short(job.name) for job in jobs if "@" in job.name}
    return [job.address if job.name in shared else job.name for job in jobs if job.checkpoint]


def _show_plans(api: "Client", jobs: list[str], as_json: bool) -> None:
    plans = [api.retention_plan(job) for job in jobs]
    header = ("CHECKPOINT", "JOB", "CREATED", "SIZE", "REHEARSED", "FATE", "FAULT")
    rows = (
        (
            f.checkpoint,
            plan.job,
            f.created,
            size(f.size),
            "yes" if f.rehearsed else "no",
            f"keep: {f.kept}" if f.kept else "remove",
            f.fault,
        )
        for plan in plans
        for f in plan.fates
    )
    answer_in_table(as_json, [dict(plan, dry_run=True) for plan in plans], header, rows)
    if not as_json:
        say("This was a dry run: nothing was removed.")


def _apply(api: "Client", jobs: list[str], as_json: bool) -> None:
    runs = []
    for job in jobs:
        runs.append(done := api.run_retention(job))
        for warning in done.warnings:
            say(f"ranksnap: warning: {warning}")
        for checkpoint in () if as_json else done.removed:
            print(f"Removed checkpoint {checkpoint} of job {job}")
    if as_json:
        print_json(runs)
    elif any(done.removed for done in runs):
        print(f"Freed {size(sum(done.freed_bytes for done in runs))}")
    else:
        print("Nothing was removed")
