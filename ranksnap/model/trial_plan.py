"""Which GPUs and RDMA ports a trial can use, and how its ranks' answers fill its table."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, get_args

from ranksnap.model.rdma import RdmaDevice
from ranksnap.model.trial import (
    HOST_MEMORY,
    JOB,
    NEW_TCP,
    PLACES,
    TCP,
    Outcome,
    RankPlan,
    Result,
    Row,
    Stage,
    TrialGpu,
    TrialNode,
    TrialOrder,
    TrialPort,
)

_MOST_CAUSES = 4


class Plan(NamedTuple):
    parts: list[list[RankPlan]]
    """Each node's ranks. All have as many."""
    rows: tuple[Row, ...]


def plan(order: TrialOrder, nodes: Sequence[TrialNode]) -> Plan:
    """A rank for each GPU. Every port goes with a GPU, and every GPU with a port."""
    gpus, unused_gpus = _gpus(nodes, order.gpu_mib)
    ports, unused_ports = _ports(nodes)
    count = max(len(gpus), 1)

    def rank(part: int, number: int) -> RankPlan:
        own = ports[number::count] or ([ports[number % len(ports)]] if ports else [])
        return RankPlan(
            part=part,
            address=nodes[part].address,
            secret=order.secret,
            gpu=gpus[number][part] if gpus else None,
            ports=tuple(port[part] for port in own),
        )

    parts = [[rank(part, number) for number in range(count)] for part in range(len(nodes))]
    rows = [Row(check=JOB), Row(check=HOST_MEMORY), *(Row(check=gpu[0].check) for gpu in gpus), *unused_gpus]
    rows += [Row(check=TCP), Row(check=NEW_TCP), *(Row(check=c) for c in dict.fromkeys(_rdma(parts[0])))]
    rows += unused_ports
    if not (gpus and ports):
        rows.append(Row(check="RDMA from GPU memory", reason="it needs both a GPU and an RDMA port"))
    return Plan(parts, tuple(rows))


def _rdma(ranks: Sequence[RankPlan]) -> Iterator[str]:
    for rank in ranks:
        for port in rank.ports:
            yield from (port.check("host", None), port.new_check)
            yield from (port.check(place, rank.gpu) for place in PLACES)


def _gpus(nodes: Sequence[TrialNode], mib: int) -> tuple[list[list[TrialGpu]], list[Row]]:
    """A swap pairs GPUs in their order. So one is used only if those in its place are free on all nodes."""
    used, unused = [], []
    for index, same in enumerate(zip_longest(*(node.facts.gpu.gpus for node in nodes))):
        label = f"GPU {index}"
        reasons = [
            f"on {node.node}, {node.obstacles[gpu.uuid]}" if gpu else f"{node.node} has no {label}"
            for node, gpu in zip(nodes, same, strict=True)
            if not gpu or gpu.uuid in node.obstacles
        ]
        if reasons:
            unused.append(Row(check=f"{label} memory", reason=reasons[0]))
        else:
            used.append([TrialGpu(label=label, uuid=gpu.uuid, mib=mib) for gpu in same])
    if not used and not unused:
        reason = "; ".join(nodes[0].facts.gpu.problems) or "there is no GPU"
        unused.append(Row(check="GPU memory", reason=f"on {nodes[0].node}, {reason}"))
    return used, unused


def _ports(nodes: Sequence[TrialNode]) -> tuple[list[list[TrialPort]], list[Row]]:
    """Paired as a restore pairs them: by name, and the rest in order."""
    shared = set.intersection(*({_name(port) for port in node.ports} for node in nodes))
    ordered = (sorted(node.ports, key=lambda p: (_name(p) not in shared, _name(p))) for node in nodes)
    used, unused = [], []
    for same in zip_longest(*ordered):
        label = "/".join(dict.fromkeys(_name(port) for port in same if port))
        if lacking := [node.node for node, port in zip(nodes, same, strict=True) if not port]:
            unused.append(Row(check=f"RDMA {label}", reason=f"{lacking[0]} has no port to pair with it"))
        else:
            used.append([TrialPort(label=label, device=port) for port in same])
    if not used and not unused:
        unused.append(Row(check="RDMA", reason="no RDMA port is up"))
    return used, unused


def _name(port: RdmaDevice) -> str:
    return port.name if port.port == 1 else f"{port.name}:{port.port}"


def enter(rows: Sequence[Row], stage: Stage, outcomes: Sequence[Outcome]) -> tuple[Row, ...]:
    """A check has passed only if it did in every rank that made it."""
    return tuple(_entered(row, stage, [o for o in outcomes if o.check == row.check]) for row in rows)


def _entered(row: Row, stage: Stage, outcomes: Sequence[Outcome]) -> Row:
    if not outcomes:
        return row
    worst = max(outcomes, key=lambda outcome: get_args(Result).index(outcome.result))
    if worst.result == "not tried" and stage == "without":
        return row.replace(reason=worst.detail)
    # Only the run without ranksnap can find that the hardware lacks something.
    causes = [f"{stage}: {outcome.detail}" for outcome in outcomes if outcome.result != "passed"]
    results = row.results | {stage: "failed" if causes else "passed"}
    return row.replace(results=results, causes=(*row.causes, *causes[:_MOST_CAUSES]))


def given_up(rows: Sequence[Row]) -> tuple[str, ...]:
    """The checks that have failed once, or that the hardware cannot make."""
    return tuple(row.check for row in rows if row.failed or row.reason)
