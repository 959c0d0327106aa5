"""`ranksnap server`."""

from pathlib import Path
from typing import Annotated

import typer

from ranksnap.cli.options import AsJson


def server(
    listen: Annotated[
        str | None,
        typer.Option(envvar="RANKSNAP_LISTEN", metavar="HOST:PORT", help="By default, that of RANKSNAP_API."),
    ] = None,
    tls_certificate: Annotated[
        Path | None, typer.Option(envvar="RANKSNAP_TLS_CERTIFICATE", help="Serve HTTPS with this PEM chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(envvar="RANKSNAP_TLS_KEY", help="Its key, if that is in another file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve the API and run the workflows. Any number can run at once."""
    import asyncio
    import logging

    from ranksnap import settings
    from ranksnap.api.server import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("ranksnap").setLevel(logging.INFO)
    asyncio.run(serve(settings.load(), listen, tls_certificate, tls_key))
    if as_json:
        print("{}")
