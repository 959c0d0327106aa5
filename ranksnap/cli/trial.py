"""`ranksnap doctor --trial`."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ranksnap.api.client import Client
from ranksnap.api.schemas import NewTrial
from ranksnap.cli import configuration
from ranksnap.cli.output import Table, plain, print_json, say, size
from ranksnap.cli.session import Outage, session
from ranksnap.doctor.redaction import secrets_among
from ranksnap.doctor.report import Report
from ranksnap.model.errors import BadUsage, Unavailable
from ranksnap.model.trial import STAGES, Speed, Trial

_POLL_SECONDS = 0.3
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_INTERRUPTED = 130
_DOING = {
    "survey": "asking the nodes what they have",
    "without": "running the job's program without ranksnap",
    "running": "running it as a job",
    "checkpoint": "checkpointing it",
    "restore": "stopping and restoring it",
    "swap": "swapping its nodes",
    "clean-up": "cleaning up",
}


def conduct(nodes: str, gpu_mib: int | None, file: Path | None, as_json: bool) -> int:
    """Returns the exit code."""
    folder = (file or Path("report")).absolute().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise BadUsage(f"the report cannot be written in {folder}. Name another file with --report.")
    with session() as api:
        asked = {"nodes": [node.strip() for node in nodes.split(",")], "gpu_mib": gpu_mib}
        body = NewTrial.model_validate({key: value for key, value in asked.items() if value is not None})
        with _interrupts() as interrupts:
            trial = _follow(api, api.start_trial(body), interrupts)
        known = secrets_among(os.environ | configuration.from_files())
        report = Report.of(api, trial, [*known, configuration.load().token or ""])
    file = file or Path(f"ranksnap-{trial.name}.json")
    try:
        file.write_text(report.model_dump_json(indent=2) + "\n")
    finally:
        print_json(report) if as_json else _print(report)
    say(f"The report is in {file}.")
    return _INTERRUPTED if interrupts else 0 if report.ok else 1


@contextmanager
def _interrupts() -> Iterator[list[int]]:
    noted: list[int] = []
    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: noted.append(number)) for number in heeded}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _follow(api: Client, trial: Trial, interrupts: list[int]) -> Trial:
    """It is still `running` if we lost sight of it. The server ends it and cleans up all the same."""
    began, outage, shown, cancelled = time.monotonic(), Outage(), "", False
    say(f"{trial.name} has begun")
    while trial.state == "running":
        if cancelled and len(interrupts) > 1:
            return trial.replace(error="it was interrupted, and the server is still cleaning up")
        if trial.stage != shown:
            shown = trial.stage
            with suppress(OSError):  # the terminal has hung up
                say(f"  {time.monotonic() - began:5.1f} s  {_DOING[shown]}")
        try:
            if interrupts and not cancelled:
                api.cancel_trial(trial.name)
                cancelled = True
                say("Cancelling, and waiting for the clean-up. Ctrl-C again leaves it to the server.")
            time.sleep(_POLL_SECONDS)
            trial = api.trial(trial.name)
            outage.end()
        except Unavailable as error:
            if len(interrupts) > 1 or not outage.endure(error):
                return trial.replace(error=f"gave up waiting: {error} The trial goes on once it is back.")
    return trial


def _print(report: Report) -> None:
    trial = report.trial
    if trial.rows:
        rows = ((row.check, *(row.results[stage] for stage in STAGES)) for row in trial.rows)
        Table(("CHECK", *map(str.upper, STAGES))).print(rows)
        print()
    if trial.speeds:
        Table(("SPEED", "", "WITHOUT", "WITH RANKSNAP", "RESTORED")).print(_speeds(trial))
        print()
    notes = [("not tried", row.check, row.reason) for row in trial.rows if row.reason]
    if len(trial.nodes) == 1:
        notes.append(("not tried", "swap", "it needs a second node"))
    notes += dict.fromkeys(("warning", o.kind, warning) for o in report.operations for warning in o.warnings)
    notes += (("failed", row.check, cause) for row in trial.rows for cause in row.causes)
    notes += (("failed", "clean-up", leftover) for leftover in trial.leftovers)
    Table().print(notes)
    untold = trial.error and not any(trial.error in cause for row in trial.rows for cause in row.causes)
    verdict = trial.state if trial.state in ("passed", "failed") else "did not end"
    print(plain(f"The trial {verdict}{f': {trial.error}' if untold else ''}".rstrip(".") + "."))


def _speeds(trial: Trial) -> Iterator[tuple[str | None, ...]]:
    for row in trial.rows:
        found = {speed.stage: speed for speed in trial.speeds if speed.check == row.check}
        if found:
            base = found.get("without")
            speeds = base, found.get("running"), found.get("swap") or found.get("restore")
            yield row.check, "bandwidth", *(_bandwidth(speed, base) if speed else None for speed in speeds)
            yield "", "latency", *(_latency(speed, base) if speed else None for speed in speeds)


def _bandwidth(speed: Speed, base: Speed | None) -> str:
    ratio = f" ({speed.bytes_per_second / base.bytes_per_second:.2f}x)" if base and base is not speed else ""
    return f"{size(speed.bytes_per_second)}/s{ratio}"


def _latency(speed: Speed, base: Speed | None) -> str:
    ratio = f" ({speed.latency_seconds / base.latency_seconds:.2f}x)" if base and base is not speed else ""
    return f"{speed.latency_seconds * 1e6:,.1f} us{ratio}"
