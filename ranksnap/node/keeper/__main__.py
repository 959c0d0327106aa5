"""The fork server: keepers and rehearsals are forked from one process that has already loaded their code.

Loading it takes half a second, which would otherwise be part of every restore.
"""

import gc
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

from ranksnap.model.errors import RanksnapError
from ranksnap.model.os_errors import explained
from ranksnap.model.record import build_validators
from ranksnap.node.keeper.deputy import Deputy
from ranksnap.node.keeper.handle import Handle
from ranksnap.node.keeper.keeper import Keeper
from ranksnap.node.keeper.rehearsal import trial
from ranksnap.node.linux import network_namespace, syscalls, wire
from ranksnap.node.state.job_folder import JobFolder
from ranksnap.node.state.keeper_protocol import Orders, RehearsalOrders

log = logging.getLogger("keeper")
_M_ARENA_MAX = -8


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    # Each step has a new thread, and glibc would keep libbpf's 12 MiB in a heap for each of those.
    syscalls.call("mallopt", _M_ARENA_MAX, 1)
    orders = _fork_on_orders()
    if isinstance(orders, RehearsalOrders):
        trial.main(orders)
    _join_network(orders)
    deputy = Deputy()
    deputy.run(partial(_keep, orders, deputy))
    os._exit(0)


def _join_network(orders: Orders) -> None:
    """Ahead of the deputy, so that every keeper, and all that one starts, is in the job's network."""
    try:
        network_namespace.move_in(orders.caller)
    except (RanksnapError, OSError) as error:
        log.exception("the keeper cannot enter its caller's network")
        if orders.handle is not None:
            failed = wire.Failed(
                kind="error", error=explained(error, f"the job's keeper on {orders.stay.node}")
            )
            wire.offer_json(socket.socket(fileno=orders.handle), failed)
        JobFolder.of(orders.stay.keeper).socket.unlink(missing_ok=True)
        os._exit(0)


def _keep(orders: Orders, deputy: Deputy) -> None:
    memo, handle = deputy.slate.read(), None
    if memo and orders.launch and orders.launch.detach:  # the first keeper has closed it
        deputy.descriptors.discard(orders.handle or -1)
    elif orders.handle is not None and orders.launch:
        handle = Handle(socket.socket(fileno=orders.handle), orders.stay.keeper, detach=orders.launch.detach)
    try:
        Keeper(orders, handle, deputy, memo).run()
    except (RanksnapError, OSError) as error:
        if deputy.slate.written:
            raise
        log.exception("the keeper failed")
        if handle:
            handle.report_failure(explained(error, f"the job's keeper on {orders.stay.node}"))
    with suppress(OSError):
        JobFolder.of(orders.stay.keeper).socket.unlink()


def _fork_on_orders() -> Orders | RehearsalOrders:
    """Returns only in a new process."""
    build_validators()
    gc.freeze()  # or each keeper's collector would copy the pages that they share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    agent = socket.socket(fileno=sys.stdin.fileno())
    while frame := wire.receive(agent, with_fds=True):
        with suppress(OSError):  # whoever waits for that keeper sees its sockets close
            if os.fork() == 0:
                agent.detach()
                break
        for fd in frame.fds:
            os.close(fd)
    else:
        sys.exit()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    if frame.kind == wire.REHEARSAL:
        return RehearsalOrders.model_validate_json(frame.data).replace(asker=frame.fds[0])
    orders = Orders.model_validate_json(frame.data)
    with JobFolder.of(orders.stay.keeper).keeper_log.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    return orders.replace(**dict(zip(("listener", "handle"), frame.fds, strict=False)))


if __name__ == "__main__":
    main()
