"""Carries a job's RDMA state over a checkpoint. `docs/rdma.md` describes the steps and their order."""

from ranksnap.node.ranks.rdma.devices import local_devices
from ranksnap.node.ranks.rdma.pairing import shortfalls
from ranksnap.node.ranks.rdma.steps import Verbs

__all__ = ["Verbs", "local_devices", "shortfalls"]
