"""`ranksnap agent`."""

import os

from ranksnap.model.errors import Refused


def agent() -> None:
    """Run this node's agent, as root. Jobs keep running when it stops, and it finds them again."""
    if os.geteuid() != 0:
        raise Refused("the agent needs root, to make namespaces and to run CRIU.")

    import asyncio
    import logging

    from ranksnap import settings, telemetry
    from ranksnap.workflows.agent import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", level=logging.INFO)
    telemetry.configure("ranksnap-agent")
    asyncio.run(serve(settings.load()))
