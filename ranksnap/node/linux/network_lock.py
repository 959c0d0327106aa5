"""Silences a job's TCP connections, so that both ends of each stay as they were saved."""

import ctypes
import secrets
from collections.abc import Sequence
from functools import cache
from ipaddress import ip_address
from pathlib import Path

from ranksnap.model.errors import StepError
from ranksnap.model.host import TcpSocket

_CRIU_MARK = 0xC114  # on the packets that CRIU sends to a socket while it restores it
_FAMILIES = {4: "ip", 6: "ip6"}


def rules(table: str, sockets: Sequence[TcpSocket]) -> str:
    """Addresses are parsed and ports are numbers, so nothing here is text that a job chose."""
    flows: dict[int, set[str]] = {4: set(), 6: set()}
    sets, drops, listeners = [], [], []
    for s in sockets:
        local = ip_address(s.local.ip)
        if s.peer is None:
            to = "" if local.is_unspecified else f"{_FAMILIES[local.version]} daddr {local} "
            listeners.append(f"{to}tcp dport {s.local.port} tcp flags & (syn | ack) == syn drop")
        else:
            ends = f"{local} . {s.local.port}", f"{ip_address(s.peer.ip)} . {s.peer.port}"
            flows[local.version] |= {" . ".join(ends), " . ".join(reversed(ends))}
    for version, family in _FAMILIES.items():
        if flows[version]:
            end = f"ipv{version}_addr . inet_service"
            elements = ", ".join(sorted(flows[version]))
            sets.append(f"set flows{version} {{ type {end} . {end}; elements = {{ {elements} }}; }}")
            drops.append(f"{family} saddr . tcp sport . {family} daddr . tcp dport @flows{version} drop")
    chains = [
        f"chain {hook} {{ type filter hook {hook} priority raw; meta mark {_CRIU_MARK} accept; "
        + "".join(f"{rule}; " for rule in own)
        + "}"
        for hook, own in (("input", drops + listeners), ("output", drops))
    ]
    # An owned table goes when its owner dies, and a firewall that reloads cannot flush it.
    return "\n".join([f"table inet {table} {{", "flags owner", *sets, *chains, "}"])


@cache
def _library(tools: Path) -> ctypes.CDLL:
    nft = ctypes.CDLL(str(tools / "lib/libnftables.so.1"))
    nft.nft_ctx_new.restype = ctypes.c_void_p
    nft.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return nft


class NetworkLock:
    def __init__(self, tools: Path) -> None:
        self._nft = _library(tools)
        self._table = f"ranksnap_{secrets.token_hex(6)}"
        self._context: ctypes.c_void_p | None = None
        self._held = False

    def take(self, sockets: Sequence[TcpSocket]) -> None:
        """In place of those that it held, with no moment between."""
        if not sockets:
            self.release()
            return
        self._run((f"delete table inet {self._table}\n" if self._held else "") + rules(self._table, sockets))
        self._held = True

    def release(self) -> None:
        if self._held:
            self._run(f"delete table inet {self._table}")
            self._held = False

    def _run(self, commands: str) -> None:
        if self._context is None:
            self._context = ctypes.c_void_p(self._nft.nft_ctx_new(0))
            self._nft.nft_ctx_buffer_error(self._context)
        if self._nft.nft_run_cmd_from_buffer(self._context, commands.encode()):
            cause = self._nft.nft_ctx_get_error_buffer(self._context).decode().partition("\n")[0]
            raise StepError(f"nftables refused the job's TCP lock: {cause}")
