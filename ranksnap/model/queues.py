"""The names by which workflows, activities and their clients find each other in Temporal."""

from ranksnap.model.places import machine_of

SERVER_QUEUE = "ranksnap"
FAN_OUT_WORKFLOW = "fan-out"
HOLDING_QUERY = "holding"

LARGEST_INLINE_PAYLOAD = 96 << 10
"""A larger value goes through the store."""


def node_queue(node: str) -> str:
    return f"ranksnap-node-{machine_of(node)}"
