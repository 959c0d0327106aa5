"""What Temporal's UI shows of an operation: each node's state, and the attributes to find it by."""

from collections.abc import Iterable
from itertools import islice

from temporalio import workflow

from ranksnap.activities import visibility
from ranksnap.model.step import Entry

_MOST_STATES = 40
_MOST_NAMED = 32
_MOST_INDEXED_BYTES = 1500  # Temporal refuses a value of more than 2 KiB


class Board:
    """The workflow's current details. They are read by a query, and so add nothing to the history."""

    def __init__(self) -> None:
        self._steps: dict[str, list[str]] = {}
        """Those that are running on each node. The first is the one shown."""
        self._states: dict[str, str] = {}
        self._nodes: dict[str, dict[str, None]] = {}
        self._heading: list[str] = []
        workflow.set_signal_handler(visibility.PROGRESS_SIGNAL, self._progress)

    def announce(self, line: str) -> None:
        """It stays above the table."""
        self._heading = [line, ""]
        workflow.set_current_details(line)

    def begin(self, node: str, step: str) -> None:
        (running := self._steps.setdefault(node, [])).append(step)
        self._show(node, f"{running[0]}: running")

    def end(self, node: str, step: str, *, failed: bool) -> None:
        shown = (running := self._steps[node])[0]
        running.remove(step)
        if failed or not running:
            self._show(node, f"{step}: {'failed' if failed else 'done'}")
        elif step == shown:
            self._show(node, f"{running[0]}: running")

    def _progress(self, node: str, done: int) -> None:
        if running := self._steps.get(node):
            self._show(node, f"{running[0]}: {done >> 20:,} MiB so far")

    def _show(self, node: str, state: str) -> None:
        if old := self._states.get(node):
            del self._nodes[old][node]
            if not self._nodes[old]:
                del self._nodes[old]
        self._states[node] = state
        self._nodes.setdefault(state, {})[node] = None
        rows = (f"| {_named(nodes)} | {state} |" for state, nodes in self._nodes.items())
        workflow.set_current_details(
            "\n".join([*self._heading, "| Nodes | State |", "|---|---|", *islice(rows, _MOST_STATES)])
        )


def _named(nodes: dict[str, None]) -> str:
    more = f" and {len(nodes) - _MOST_NAMED} more" if len(nodes) > _MOST_NAMED else ""
    return ", ".join(f"`{node}`" for node in islice(nodes, _MOST_NAMED)) + more


class Index:
    """The search attributes. Setting one that Temporal does not know would stall the workflow."""

    def __init__(self) -> None:
        self.enabled = False
        self._nodes: list[str] = []
        self._failed = False

    def set(self, **values: str | None) -> None:
        if self.enabled:
            updates = [visibility.KEYWORDS[name].value_set(value) for name, value in values.items() if value]
            workflow.upsert_search_attributes(updates)

    def step(self, step: Entry) -> None:
        if not self._failed:
            self.set(step=step.name)

    def failure(self, nodes: Iterable[str]) -> None:
        """The step stays the one that failed, and its nodes are among those that there is room for."""
        self._failed = True
        self.nodes(nodes)

    def retry(self) -> None:
        self._failed = False

    def nodes(self, nodes: Iterable[str]) -> None:
        room, kept = _MOST_INDEXED_BYTES, []
        for node in dict.fromkeys([*nodes, *self._nodes]):
            if (room := room - len(node) - 3) < 0:
                break
            kept.append(node)
        if self.enabled and set(kept) != set(self._nodes):
            workflow.upsert_search_attributes([visibility.NODES.value_set(kept)])
        self._nodes = kept
