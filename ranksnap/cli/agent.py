"""`ranksnap agent`."""

import os
import sys

from ranksnap.cli import configuration
from ranksnap.model.errors import Refused


def agent() -> None:
    """Run this node's agent, as root. Jobs keep running when it stops, and it finds them again."""
    if os.geteuid() != 0:
        raise Refused("the agent needs root, to make namespaces and to run CRIU.")
    if not hasattr(os, "pidfd_open"):
        raise Refused(
            f"the agent needs os.pidfd_open, and {sys.executable} was built without it, as conda's Pythons "
            "can be. Install ranksnap with the system's Python. Jobs may use any."
        )

    import asyncio

    from ranksnap import logs, storage, telemetry
    from ranksnap.temporal.agent import serve

    storage.bound_memory()
    found = configuration.load()
    logs.configure(found.log_format)
    telemetry.configure("ranksnap-agent", found.node)
    asyncio.run(serve(found))
