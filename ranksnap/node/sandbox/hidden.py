"""The fast paths that this node has and a job does not get, since no checkpoint could carry them.

Standard library only.
"""

import os
import stat
from contextlib import suppress
from glob import glob

# Their handles are the kernel's, and pass from rank to rank inside messages that nothing can rewrite.
_COPIERS = {"/dev/knem": "KNEM", "/dev/xpmem": "XPMEM"}
_GDRCOPY = "/dev/gdrdrv"
_DRIVERS = "/sys/class/infiniband/*/device/driver"
_VENDOR_PATHS = {
    "mlx5_core": "mlx5's own interfaces (UCX's rc_mlx5 and dc_mlx5, IBGDA, SHARP: plain verbs are used)",
    "efa": "EFA's SRD (nothing as fast replaces it)",
}


def copiers() -> list[str]:
    """The devices that the job's init keeps it from opening. UCX and Open MPI then copy with CMA."""
    return [path for path in _COPIERS if os.path.lexists(path) and stat.S_ISCHR(os.lstat(path).st_mode)]


def notice() -> str | None:
    """For `run` and `doctor`. The verbs library hides all but the devices above."""
    found = [f"{_COPIERS[path]} (CMA copies between ranks)" for path in copiers()]
    if os.path.exists(_GDRCOPY):
        found.append("gdrcopy (CUDA copies small messages)")
    for link in sorted(glob(_DRIVERS)):
        with suppress(OSError, KeyError):
            found.append(_VENDOR_PATHS[os.path.basename(os.readlink(link))])
    if not found:
        return None
    return f"hidden from jobs on this node: {'; '.join(dict.fromkeys(found))}. See docs/compatibility.md."
