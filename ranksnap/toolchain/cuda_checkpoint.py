"""NVIDIA's official cuda-checkpoint, from a given file or from NVIDIA's repository."""

import hashlib
import platform
import re
from pathlib import Path

from ranksnap.model.errors import BadUsage, Refused, Unavailable
from ranksnap.toolchain.parts import Part

_NAME = "cuda-checkpoint"
FILE = f"bin/{_NAME}"
_COMMIT = "6ec728aff032c18c9fb0794a272d94c6adcce508"
_REPOSITORY = "https://raw.githubusercontent.com/NVIDIA/cuda-checkpoint"
_DIGESTS = {"x86_64": "707fa7f54136824d6c1d6dd724b9b1717610f831033c00d06da474de363a06db"}


def has_driver() -> bool:
    return Path("/proc/driver/nvidia/version").exists() or Path("/dev/nvidiactl").exists()


def part(file: Path | None, sha256: str | None) -> Part:
    """Takes `file`, or else downloads. `sha256` stands in for the pinned digest."""
    machine = platform.machine()
    expected = (sha256 or _DIGESTS.get(machine, "")).lower()
    if sha256 and not re.fullmatch(r"[0-9a-f]{64}", expected):
        raise BadUsage(f"--cuda-checkpoint-sha256 takes 64 hexadecimal digits, not {sha256!r}.")
    if not expected or not (file or machine in _DIGESTS):
        raise Refused(
            f"no cuda-checkpoint is pinned for {machine}. Take bin/{machine}_Linux/cuda-checkpoint from "
            "NVIDIA's repository, and give --cuda-checkpoint PATH and --cuda-checkpoint-sha256 DIGEST."
        )
    # A given file is checked at once, even when the right binary is installed already.
    given = _checked(_read(file), expected, str(file)) if file else None

    def build(out: Path) -> None:
        url = f"{_REPOSITORY}/{_COMMIT}/bin/{machine}_Linux/{_NAME}"
        target = out / FILE
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(_checked(_download(url), expected, url) if given is None else given)
        target.chmod(0o755)

    return Part(_NAME, expected, build)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise BadUsage(f"cannot read {file}: {error.strerror}.") from None


def _download(url: str) -> bytes:
    from urllib.request import urlopen

    try:
        with urlopen(url, timeout=30) as response:
            return bytes(response.read())
    except OSError as error:
        raise Unavailable(
            f"cannot download {url}: {error}. Copy it here and run `ranksnap setup --cuda-checkpoint PATH`."
        ) from None


def _checked(binary: bytes, expected: str, origin: str) -> bytes:
    found = hashlib.sha256(binary).hexdigest()
    if found != expected:
        raise Refused(
            f"{origin} has the SHA-256 {found}, not {expected}, and was not installed. "
            "For another release of NVIDIA's, give its digest with --cuda-checkpoint-sha256."
        )
    return binary
