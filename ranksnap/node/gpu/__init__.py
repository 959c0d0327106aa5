"""Moving a job's processes through the CUDA checkpoint states, and finding out whether that can work."""

from ranksnap.node.gpu.gate import GATE_LIBRARY, Gate
from ranksnap.node.gpu.loading import Loading
from ranksnap.node.gpu.saving import Saving
from ranksnap.node.gpu.staging import Staging
from ranksnap.node.gpu.states import Gpus
from ranksnap.node.gpu.survey import local_gpus

__all__ = ["GATE_LIBRARY", "Gate", "Gpus", "Loading", "Saving", "Staging", "local_gpus"]
