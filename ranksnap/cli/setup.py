"""`ranksnap setup`."""

from pathlib import Path
from typing import Annotated

import typer

from ranksnap.cli.options import AsJson
from ranksnap.cli.output import say
from ranksnap.model.errors import BadUsage


def setup(
    cuda_checkpoint: Annotated[
        Path | None, typer.Option(help="NVIDIA's binary, in place of a download.", metavar="PATH")
    ] = None,
    cuda_checkpoint_sha256: Annotated[
        str | None, typer.Option(help="Its digest, in place of the pinned one.", metavar="DIGEST")
    ] = None,
    bundle: Annotated[
        Path | None,
        typer.Option(help="Write only the node's tools, to a folder for other machines.", metavar="DIR"),
    ] = None,
    portable: Annotated[
        Path | None,
        typer.Option(
            help="Write only a copy of ranksnap that needs no Python, for containers.", metavar="DIR"
        ),
    ] = None,
    offline: Annotated[
        Path | None,
        typer.Option(
            help="Write only one archive with all that `up` needs, for machines with no network.",
            metavar="FILE",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Install what this machine needs: CRIU, ranksnap's libraries, Temporal and PostgreSQL.

    It can be repeated, and builds only what has changed.
    """
    import json

    from ranksnap import paths
    from ranksnap.toolchain import cuda_checkpoint as nvidia
    from ranksnap.toolchain import install, programs

    if offline:
        from ranksnap.toolchain.offline import pack

        if bundle or portable:
            raise BadUsage("--offline holds what --bundle and --portable would write. Leave those out.")
        digest = pack(file := offline.absolute(), say, cuda_checkpoint, cuda_checkpoint_sha256)
        document = json.dumps({"offline": str(file), "sha256": digest})
        typer.echo(document if as_json else f"Ready: {file}, with the SHA-256 {digest}")
        return
    if portable:
        from ranksnap.toolchain.portable import lay_out

        lay_out(folder := portable.absolute())
        if not bundle:
            typer.echo(json.dumps({"portable": str(folder)}) if as_json else f"Ready: {folder}/bin/ranksnap")
            return
    tools = bundle.absolute() if bundle else paths.tools()
    if cuda_checkpoint or cuda_checkpoint_sha256:
        install.install_cuda_checkpoint(tools, say, cuda_checkpoint, cuda_checkpoint_sha256)
    elif bundle or nvidia.has_driver():
        install.try_cuda_checkpoint(tools, say)
    elif not (tools / nvidia.FILE).exists():
        say("Skipping cuda-checkpoint: this machine has no NVIDIA driver.")
    install.install_tools(tools, say)
    found = {"tools": str(tools)}
    if not bundle:
        found |= {"temporal": str(programs.temporal(say)), "postgresql": str(programs.postgresql(say))}
    typer.echo(json.dumps(found) if as_json else f"Ready. The node's tools are in {tools}")
