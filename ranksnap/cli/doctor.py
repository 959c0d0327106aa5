"""`ranksnap doctor`."""

import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ranksnap import paths
from ranksnap.cli.configuration import from_files, load
from ranksnap.cli.options import AsJson
from ranksnap.cli.output import Table, print_json
from ranksnap.cli.session import session
from ranksnap.model.errors import BadUsage


def doctor(
    rootfs: Annotated[
        Path | None,
        typer.Option(
            help="Check only that a job can be saved inside this unpacked image. Its shell runs as root.",
            metavar="DIR",
            exists=True,
            file_okay=False,
            resolve_path=True,
        ),
    ] = None,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Ask every node for its architecture, driver and capture path.")
    ] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="With --cluster: stop asking a node that is gone for good."),
    ] = None,
    as_json: AsJson = False,
    trial: Annotated[
        str | None,
        typer.Option(
            metavar="NODE,...",
            help="Take a built-in job through a checkpoint, a stop and a swap on these nodes. For admins.",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="With --trial: where to write its report."),
    ] = None,
    gpu_mib: Annotated[
        int | None, typer.Option(metavar="MIB", help="With --trial: how much to check on each GPU.")
    ] = None,
) -> None:
    """Check that this node can checkpoint and restore, and say how to mend what it cannot.

    Exits with 1 if a check failed. Warnings do not change the exit code.
    """
    if cluster and rootfs:
        raise BadUsage("--cluster and --rootfs are two checks. Run one at a time.")
    if forget and not cluster:
        raise BadUsage("--forget needs --cluster.")
    if trial is not None:
        from ranksnap.cli.trial import conduct

        if cluster or rootfs:
            raise BadUsage("--trial is a check of its own. Run it without --cluster and --rootfs.")
        raise typer.Exit(conduct(trial, gpu_mib, report, as_json))
    if report or gpu_mib is not None:
        raise BadUsage("--report and --gpu-mib need --trial.")
    healthy = _examine_cluster(forget or [], as_json) if cluster else _examine_node(rootfs, as_json)
    raise typer.Exit(0 if healthy else 1)


def _examine_cluster(forget: list[str], as_json: bool) -> bool:
    from ranksnap.doctor import cluster

    with session() as api:
        for node in forget:
            api.forget_node(node)
        reports = api.nodes()
    findings = cluster.findings(reports)
    healthy = all(finding.result != "failed" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "nodes": reports, "checks": findings})
        return healthy
    Table(cluster.COLUMNS).print(map(cluster.row, reports))
    if findings:
        print()
        Table().print((finding.result, finding.check, finding.detail) for finding in findings)
    return healthy


def _examine_node(rootfs: Path | None, as_json: bool) -> bool:
    from ranksnap.doctor.finding import examine

    findings = []
    for name, check in _checks(rootfs).items():
        findings.append(finding := examine(name, check))
        if not as_json:
            detail = textwrap.indent(finding.detail, " " * 22).lstrip()
            typer.echo(f"{finding.result:9}{name:13}{detail}")
    healthy = all(finding.result != "failed" for finding in findings)
    if as_json:
        typer.echo(json.dumps({"ok": healthy, "checks": [finding.model_dump() for finding in findings]}))
    return healthy


def _checks(rootfs: Path | None) -> dict[str, Callable[[], str]]:
    from ranksnap.doctor import node, services

    tools = paths.tools()
    trial = {"tools": lambda: node.tools(tools), "checkpoint": lambda: node.checkpoint(tools)}
    if rootfs:
        return trial | {"image": lambda: node.image(tools, rootfs)}
    return trial | {
        "plugin": lambda: node.plugins(tools),
        "kernel": lambda: node.kernel(tools),
        "tcp-lock": node.tcp_lock,
        "addresses": lambda: node.addresses(tools),
        "rdma": node.rdma,
        "memlock": node.memlock,
        "environment": node.environment,
        "fast-paths": node.fast_paths,
        "gpu": lambda: node.gpu(tools),
        "settings": lambda: node.settings(len(from_files())),
        "agent": services.agent,
        "server": lambda: services.server(load()),
        "temporal": lambda: services.temporal(load()),
        "store": lambda: services.store(load()),
        "encryption": lambda: services.encryption(load()),
    }
