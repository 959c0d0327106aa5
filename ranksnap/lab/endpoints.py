"""The addresses and secrets of a home's services. They are chosen once, and then kept."""

import random
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from ranksnap.lab.daemon import write_private
from ranksnap.model.errors import Refused
from ranksnap.model.record import Record
from ranksnap.settings import endpoints_file

LOOPBACK = "127.0.0.1"
# Below the range of outgoing connections, one of which could take a port while its service restarts.
_PORTS = range(10240, 32768)


def port_of(address: str) -> int:
    return int(urlsplit(address if "//" in address else f"//{address}").port or 0)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def free_ports() -> Iterator[int]:
    return filter(is_free, random.SystemRandom().sample(_PORTS, 1000))


class Endpoints(Record):
    """Each field is the setting of that name."""

    api: str
    token: str
    database: str
    temporal: str
    temporal_ui: str

    @classmethod
    def choose(cls, keep_secrets_of: "Endpoints | None" = None) -> Self:
        old = keep_secrets_of
        password = urlsplit(old.database).password if old else secrets.token_hex(24)
        ports = free_ports()
        return cls(
            api=f"http://{LOOPBACK}:{next(ports)}",
            token=old.token if old else secrets.token_hex(32),
            database=f"postgresql://ranksnap:{password}@{LOOPBACK}:{next(ports)}/postgres",
            temporal=f"{LOOPBACK}:{next(ports)}",
            temporal_ui=f"http://{LOOPBACK}:{next(ports)}",
        )

    @classmethod
    def read(cls, home: Path) -> Self | None:
        file = home / endpoints_file().name
        try:
            return cls.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except PermissionError:
            raise Refused(f"{file} is another user's. Run the command again with sudo.") from None
        except ValueError:
            raise Refused(f"{file} is not as `ranksnap up` wrote it. Mend it, or use another home.") from None

    def write(self, home: Path) -> None:
        write_private(home / endpoints_file().name, self.model_dump_json(indent=2) + "\n")

    def for_users(self) -> dict[str, object]:
        """All but the database, which only the server talks to."""
        return self.model_dump(exclude={"database"})

    def ports(self) -> list[int]:
        return [port_of(address) for address in (self.api, self.database, self.temporal, self.temporal_ui)]
