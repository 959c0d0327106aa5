"""`ranksnap kubernetes`."""

from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from ranksnap.cli import configuration, options

app = typer.Typer(help="The controller and the admission webhook, which the Helm chart runs.")


@app.command()
def controller(
    apiserver: Annotated[str, typer.Option(metavar="URL", help="Kubernetes' API server.")],
    credentials: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds a service account's token and ca.crt.")
    ],
    keep_outdated: Annotated[
        str,
        typer.Option(metavar="TIME", help="How long a warm start's checkpoint outlasts its pods' revision."),
    ] = "10m",
) -> None:
    """Act on Checkpoint and Restore resources, and on warm starts. Needs an operator's token."""
    import asyncio
    import logging

    from ranksnap.api.client import Client
    from ranksnap.kubernetes.apiserver import ApiServer
    from ranksnap.kubernetes.controller import Controller
    from ranksnap.kubernetes.warm_starts import WarmStarts

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("ranksnap").setLevel(logging.INFO)
    found = configuration.load()
    with Client(found.api, found.token) as api:
        kubernetes = ApiServer(apiserver, credentials)
        warm_starts = WarmStarts(kubernetes, api, options.seconds(keep_outdated, "--keep-outdated") or 0)
        asyncio.run(Controller(kubernetes, api).serve(warm_starts.serve))


@app.command()
def webhook(
    tls_certificate: Annotated[Path, typer.Option(help="A PEM chain that Kubernetes trusts.")],
    tls_key: Annotated[Path, typer.Option(help="Its key.")],
    client_folder: Annotated[
        Path, typer.Option(metavar="DIR", help="Where each node has the portable copy.")
    ],
    socket_folder: Annotated[Path, typer.Option(metavar="DIR", help="Where each agent's socket is.")],
    host: Annotated[str, typer.Option(help="The address to listen at.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8443,
) -> None:
    """Wrap the command of each pod with the label ranksnap.io/job in `ranksnap run`."""
    from ranksnap.kubernetes.pods import NodeFolders
    from ranksnap.kubernetes.webhook import serve

    folders = NodeFolders(PurePosixPath(client_folder), PurePosixPath(socket_folder))
    serve(folders, host, port, tls_certificate, tls_key)
