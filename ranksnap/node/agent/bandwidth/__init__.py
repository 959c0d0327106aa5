"""Measures a job's own traffic, and probes the link between two nodes. See docs/bandwidth.md."""

from ranksnap.node.agent.bandwidth._probe import open_probe, run_both_ways, run_probe
from ranksnap.node.agent.bandwidth._traffic import sample_traffic

__all__ = ["open_probe", "run_both_ways", "run_probe", "sample_traffic"]
