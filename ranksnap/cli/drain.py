"""`ranksnap drain`."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from ranksnap.cli import options
from ranksnap.cli.options import AsJson
from ranksnap.cli.output import plain, print_json, say
from ranksnap.cli.session import session
from ranksnap.model.errors import BadUsage, InDoubt, NotFound, RanksnapError, Refused
from ranksnap.model.names import check_name
from ranksnap.model.places import machine_of
from ranksnap.model.pod import CONTAINER, POD

if TYPE_CHECKING:
    from ranksnap.api.client import Client
    from ranksnap.api.schemas import LinkedOperation
    from ranksnap.model.job import Job

_EXIT_CODES = {"stays": 1, "unknown": 3}


class _Report(NamedTuple):
    job: str
    owner: str
    result: str
    """`saved`, `moved`, `checked` for a dry run, `ended` by itself, `stays`, or `unknown`."""
    operation: "LinkedOperation | None" = None
    error: str | None = None


def drain(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    to: Annotated[
        str | None, typer.Option(metavar="NODE", help="Move the jobs' ranks there instead.")
    ] = None,
    wait: Annotated[
        str, typer.Option(metavar="TIME", help="How long to wait for each job that is joining or busy.")
    ] = "2m",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check that it could be done.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save and stop every job on a node, or move each to another node. One job's failure stops no other.

    Exits with 1 if a job is still there, and with 3 if one needs a look.
    """
    check_name(node, "node name")
    if to is not None and check_name(to, "node name") == node:
        raise BadUsage(f"--to names {node} itself. Give another node, or leave it out to save the jobs.")
    with session() as api:
        limits = api.caller().limits
        work = _Drain(api, node, to, options.seconds(wait, "--wait") or 0, dry_run)
        if limits:
            say(f"You reach only some jobs ({limits}), so others may stay on {node}.")
        reports = work.run(quietly=as_json)
    left = [report for report in reports if report.result in _EXIT_CODES]
    if as_json:
        jobs = [report._asdict() for report in reports]
        print_json({"node": node, "to": to, "dry_run": dry_run, "limits": limits or None, "jobs": jobs})
    elif dry_run:
        print(f"This was a dry run: no job was touched. {len(left)} of {len(reports)} would stay on {node}.")
    elif not left:
        print(f"No job{' that you reach' * bool(limits)} runs on {node}. New ones can still start there.")
    if left and not dry_run:
        say(f"ranksnap: {node} is not drained, because of {', '.join(report.job for report in left)}.")
    raise typer.Exit(max((_EXIT_CODES[report.result] for report in left), default=0))


class _Drain:
    def __init__(self, api: "Client", node: str, to: str | None, seconds: float, dry_run: bool) -> None:
        self._api = api
        self._node = node
        self._to = to
        self._seconds = seconds
        self._dry_run = dry_run
        self._interrupts: list[int] = []

    def run(self, quietly: bool) -> list[_Report]:
        """One job at a time, so that they do not compete for room. It also takes those that come later."""
        there = self._jobs_there()
        if self._to or not there:
            self._demand_known_nodes(drained_too=not there)
        reports: dict[str, _Report] = {}
        while waiting := [job for job in there if job.name not in reports]:
            for job in waiting:
                reports[job.name] = self._clear(job)
                if not quietly:
                    print(self._line(reports[job.name]), flush=True)
            try:
                there = self._jobs_there()
            except RanksnapError as error:
                say(f"ranksnap: cannot look at {self._node} again: {error}")
                return [*reports.values(), _Report("(others)", "", "unknown", error=str(error))]
        for job in there:
            if reports[job.name].result in ("saved", "moved", "ended"):
                reports[job.name] = reports[job.name]._replace(result="stays", error="it has come back.")
                if not quietly:
                    print(self._line(reports[job.name]))
        return list(reports.values())

    def _places(self, job: "Job") -> list[str]:
        return [place for place in job.keepers if machine_of(place) == self._node]

    def _jobs_there(self) -> list["Job"]:
        return [job for job in self._api.jobs(live=True) if self._places(job)]

    def _demand_known_nodes(self, drained_too: bool) -> None:
        """A misspelt node must not pass for an empty one."""
        known = {report.node: report for report in self._api.nodes()}
        for name in filter(None, [self._node if drained_too else None, self._to]):
            if name not in known:
                raise NotFound(
                    f"there is no node named {name}. No job was touched. "
                    "`ranksnap doctor --cluster` lists the nodes."
                )
        if self._to and (error := known[self._to].error):
            raise Refused(f"{self._to} can take no job: {error.rstrip('.')}. No job was touched.")

    def _clear(self, job: "Job") -> _Report:
        from ranksnap.cli.patience import when_free

        report = _Report(job.name, job.owner, "stays")
        try:
            if self._interrupts:
                raise Refused("the drain was interrupted before its turn.")
            operation = when_free(self._api, job.address, self._seconds, None, lambda _: self._conduct(job))
            report = report._replace(operation=operation, error=operation.error)
            if operation.state == "succeeded":
                return report._replace(
                    result="checked" if self._dry_run else "moved" if self._to else "saved"
                )
            if operation.state in ("failed", "running"):
                return report._replace(result="unknown")
            return report if self._places(self._api.job(job.address)) else report._replace(result="ended")
        except KeyboardInterrupt:
            self._interrupts.append(0)
            return report._replace(error="the drain was interrupted before its turn.")
        except RanksnapError as error:
            result = "unknown" if isinstance(error, InDoubt) else "stays"
            return report._replace(result=result, error=report.error or str(error))

    def _conduct(self, job: "Job") -> "LinkedOperation":
        from ranksnap.api.schemas import NewCheckpoint, NewMigration
        from ranksnap.cli.waiting import outcome

        def start() -> "LinkedOperation":
            if not self._to:
                return self._api.checkpoint(job.address, NewCheckpoint(stop=True, dry_run=self._dry_run))
            moves = {self._node: self._to}
            return self._api.migrate(job.address, NewMigration(node_map=moves, dry_run=self._dry_run))

        return outcome(self._api, start, self._interrupts)

    def _line(self, report: _Report) -> str:
        id = report.operation.id if report.operation else ""
        stays = "dry run: it would stay" if self._dry_run else "STAYS"
        way_back = f"`ranksnap restore {id} --map {self._node}=NODE`"
        if report.owner.startswith((CONTAINER, POD)):
            way_back = "`ranksnap run --restore` in a new container"
        said = {
            "saved": f"saved and stopped. {way_back} brings it back.",
            "moved": f"moved to {self._to} by {id}.",
            "checked": f"dry run: it could be {f'moved to {self._to}' if self._to else 'saved'}.",
            "ended": f"it left {self._node} by itself, and was not saved by this drain.",
            "stays": f"{stays} on {self._node}: {report.error}",
            "unknown": f"NEEDS A LOOK: {report.error}",
        }
        return plain(f"{report.job} ({report.owner}): {said[report.result]}")
