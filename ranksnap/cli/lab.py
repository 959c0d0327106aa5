"""`ranksnap lab`."""

import json
from typing import Annotated

import typer

from ranksnap import paths
from ranksnap.cli import configuration
from ranksnap.cli.options import AsJson
from ranksnap.cli.output import say
from ranksnap.cli.services import down, note_other_settings
from ranksnap.model.errors import BadUsage

app = typer.Typer(
    help="Run a cluster on this machine, with namespaces, RDMA guests or kubelets as its nodes."
)


@app.command()
def up(
    nodes: Annotated[int | None, typer.Option(help="How many; 2 in a new lab.", metavar="N")] = None,
    rdma: Annotated[bool, typer.Option("--rdma", help="Make them QEMU guests with Soft-RoCE.")] = False,
    kubernetes: Annotated[
        bool, typer.Option("--kubernetes", help="Make them nodes of Kubernetes, and install the chart.")
    ] = False,
    private_tmp: Annotated[
        bool, typer.Option("--private-tmp", help="Give each node its own /tmp and /var/tmp.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start the services and the nodes n1, n2, ...

    Run it again to start whatever has died, and to give guests and kubelets the current code and tools.
    """
    from ranksnap.lab.cluster import Lab

    configuration.load()
    lab = Lab(paths.home(), say, configuration.from_files())
    running = lab.up(nodes, rdma, private_tmp, kubernetes)
    endpoints = lab.services.endpoints
    note_other_settings(endpoints.api)
    if as_json:
        state = {"nodes": [node.model_dump() for node in running], "pids": lab.services.pids()}
        extra = {"kubeconfig": str(lab.kubeconfig)} if lab.kubeconfig else {}
        typer.echo(json.dumps(endpoints.for_users() | state | extra))
    else:
        typer.echo(f"Up. Nodes: {' '.join(node.name for node in running)}")
        typer.echo(f"API: {endpoints.api}  Temporal UI: {endpoints.temporal_ui}")
        typer.echo(f"Shared folder: {paths.home() / 'share'}")
        if lab.kubeconfig:
            typer.echo(f"For kubectl and helm: export KUBECONFIG={lab.kubeconfig}")


@app.command("exec", context_settings={"allow_interspersed_args": False})
def exec_(node: str, command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a command on a node, passing on its input, its output and its exit code."""
    from ranksnap.lab.cluster import Lab

    command = command[1:] if command[0] == "--" else command
    if not command:
        raise BadUsage("no command was given. Write it after `--`.")
    Lab(paths.home(), say, configuration.from_files()).become(node, command)


app.command()(down)
