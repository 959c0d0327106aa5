"""What the nodes' reports say about the cluster."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ranksnap.doctor.finding import Finding
from ranksnap.model.nodes import NodeFacts, NodeReport
from ranksnap.model.wording import first_few

COLUMNS = ("NODE", "VERSION", "ARCH", "KERNEL", "CRIU", "GPUS", "DRIVER", "CAPTURE", "RDMA")
_MUST_MATCH: dict[str, Callable[[NodeFacts], str | None]] = {
    "architecture": lambda facts: facts.machine,
    "driver": lambda facts: facts.gpu.driver,
}
_MOST_NAMED = 3


def row(report: NodeReport) -> tuple[object, ...]:
    if not (facts := report.facts):
        return report.node, *[None] * (len(COLUMNS) - 1)
    gpu = facts.gpu
    capture = gpu.capture or ("files only" if gpu.driver else None)
    software = (facts.release.version, facts.machine, facts.kernel, facts.criu)
    return report.node, *software, len(gpu.gpus), gpu.driver, capture, ",".join(facts.rdma) or None


def findings(reports: Sequence[NodeReport]) -> list[Finding]:
    """Only what needs attention."""
    if not reports:
        return [
            Finding(check="nodes", result="failed", detail="there is none. Start `ranksnap agent` on each.")
        ]
    return [*filter(None, map(_fault, reports)), *_differences(reports), *_other_keys(reports)]


def _fault(report: NodeReport) -> Finding | None:
    node, facts = report.node, report.facts
    if report.error:
        remedy = f". See its log there, or if the node is gone for good, add --forget {node}."
        detail = report.error if facts else report.error.rstrip(".") + remedy
        return Finding(check=node, result="failed", detail=detail)
    if facts and facts.key_problem:
        return Finding(check=node, result="failed", detail=facts.key_problem)
    if facts and facts.gpu.driver and not facts.gpu.capture:
        detail = f"{'; '.join(facts.gpu.problems)}. Until then, GPU jobs need `checkpoint --files-only`."
        return Finding(check=node, result="warning", detail=detail)
    return None


def _differences(reports: Sequence[NodeReport]) -> Iterator[Finding]:
    for name, read in _MUST_MATCH.items():
        groups = defaultdict[str, list[str]](list)
        for report in reports:
            if report.facts and (value := read(report.facts)):
                groups[value].append(report.node)
        if len(groups) > 1:
            listed = "; ".join(
                f"{value} on {first_few(nodes, _MOST_NAMED)}" for value, nodes in groups.items()
            )
            detail = f"{listed}. A checkpoint is restored only where it is the same."
            yield Finding(check=name, result="warning", detail=detail)


def _other_keys(reports: Sequence[NodeReport]) -> Iterator[Finding]:
    groups = defaultdict[str, list[str]](list)
    for report in reports:
        if report.facts and not report.facts.key_problem:
            groups[report.facts.newest_key or "none"].append(report.node)
    if len(groups) > 1:
        listed = "; ".join(f"{key} on {first_few(nodes, _MOST_NAMED)}" for key, nodes in groups.items())
        detail = f"the newest is {listed}. Give every node the same file before `ranksnap keys rotate`."
        yield Finding(check="keys", result="warning", detail=detail)
