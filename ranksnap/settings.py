"""Settings: from `RANKSNAP_*` variables, else the settings files, else the file that `ranksnap up` writes."""

import difflib
import socket
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    JsonConfigSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    TomlConfigSettingsSource,
)

from ranksnap import paths, settings_file
from ranksnap.model.errors import BadUsage

SECRETS = (
    *("token", "database", "temporal_api_key", "recovery_key"),
    *("aws_secret_access_key", "aws_session_token", "otel_exporter_otlp_headers"),
)
EXPORTED = (*settings_file.FOLDERS, "debian_mirror", *settings_file.FOREIGN)
"""The keys that are no fields of `Settings`, because their readers know only variables."""
_YEAR = 365 * 86_400
_Seconds = Annotated[float, Field(gt=0, le=_YEAR)]


def endpoints_file() -> Path:
    """Where `ranksnap up` writes the addresses and the token of the services that it started."""
    return paths.home() / "endpoints.json"


class _FileSource(TomlConfigSettingsSource):
    """The library would open a file itself, as strict UTF-8, and would pass over a pipe in silence."""

    def __init__(self, settings_cls: type[BaseSettings], entries: settings_file.Entries) -> None:
        self._texts = {
            key: entry.text for key, entry in entries.items() if entry.text and key not in EXPORTED
        }
        super().__init__(settings_cls)

    def _read_files(self, *_: object, **__: object) -> dict[str, Any]:
        return self._texts


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RANKSNAP_", env_ignore_empty=True, frozen=True)
    from_files: ClassVar[settings_file.Entries] = {}

    api: str = "http://127.0.0.1:7480"
    """Where the server listens, and where commands find it."""
    token: str | None = None
    database: str | None = None
    """A `postgresql://` URL. Only the server has it."""
    recovery_key: str | None = Field(default=None, min_length=32)
    """What servers sign checkpoints and the log's copy with. Only they have it."""
    store: str = Field(default_factory=lambda: str(paths.home() / "store"))
    """A folder, or a URL such as `s3://bucket/prefix`."""
    encryption_keys: Path | None = None
    """A file of keys. With it, all that goes into the store is encrypted."""

    temporal: str = "127.0.0.1:7233"
    temporal_namespace: str = "default"
    temporal_ui: str | None = None
    temporal_tls: bool | None = None
    """By default, on if any of the five below is set."""
    temporal_ca: Path | None = None
    temporal_certificate: Path | None = None
    temporal_key: Path | None = None
    temporal_server_name: str | None = None
    temporal_api_key: str | None = None

    node: str = Field(default_factory=socket.gethostname)
    node_address: str | None = None
    """The address at which other nodes reach this one. By default, the one that leads to Temporal."""
    remote_launch: bool = True
    """Whether a user's job on another node may start its part on this one, as `ranksnap mpirun` does."""
    follow_addresses: bool = True
    """Whether the names, addresses and ports of a job that is restored here are made to follow it."""
    container_runtime: str | None = None
    """The socket of the runtime that says which pod a caller is in, or `none`. By default, the usual ones."""
    keep_warm_seconds: float = Field(default=0, ge=0)
    """How long a node keeps its newest image, GPU staging files included, for a fast restore there."""
    node_cache_gib: float = Field(default=256, ge=0, allow_inf_nan=False)
    """The most that a node keeps of what it has fetched for replicas."""
    own_gpu_memory: bool = True
    """Whether ranksnap owns the GPU memory of the node's jobs. A job's own variable wins."""

    lease_seconds: _Seconds = 15.0
    gpu_lock_seconds: _Seconds = 10.0
    drain_seconds: _Seconds = 10.0
    step_seconds: _Seconds = 600.0
    """The deadline of each step inside the pause."""
    transfer_seconds: _Seconds = 7200.0
    """The deadline of an upload or a download."""
    bandwidth_seconds: float = Field(default=0.6, gt=0, le=5)
    """How long each look at a job's traffic lasts, and about how long each probe does."""
    baseline_limit_seconds: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """How long looks may go on before the pause. By default, 5 times `bandwidth_seconds`."""
    bandwidth_limit_seconds: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """How long they may go on afterwards. By default, 20 times `bandwidth_seconds`."""
    degraded_below: float = Field(default=0.9, gt=0, le=1)
    rehearse: bool = True
    """Whether each checkpoint is restored on trial, in namespaces of its own, before it is committed."""
    temporary_mib: int = Field(default=1024, ge=0)
    """The most that a job's temporary files may add to a checkpoint, on each node."""
    retention_seconds: _Seconds = 300.0
    """How often a server looks for checkpoints that a retention policy no longer keeps."""
    log_format: Annotated[Literal["auto", "json", "text"], BeforeValidator(str.lower)] = "auto"
    """`auto` is text on a terminal, and else JSON."""

    listen: str | None = None
    tls_certificate: Path | None = None
    tls_key: Path | None = None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        files = _FileSource(settings_cls, cls.from_files)
        return init_settings, env_settings, files, JsonConfigSettingsSource(settings_cls, endpoints_file())


KEYS = (*Settings.model_fields, *EXPORTED)
"""All that the settings file may hold."""


def nearest_key(written: str, likeness: float = 0.6) -> str | None:
    close = difflib.get_close_matches(written[:100], KEYS, n=1, cutoff=likeness)
    return next(iter(close), None)


def check_keys(entries: settings_file.Entries) -> None:
    for key, entry in entries.items():
        if key not in KEYS:
            longer = next((known for known in KEYS if known.startswith(f"{key}_")), None)
            meant = longer or nearest_key(key)
            remedy = f"Did you mean {meant}?" if meant else "See docs/settings.md."
            raise BadUsage(f"{entry.place}: there is no setting {key[:40]!r}. {remedy}")


def load(entries: settings_file.Entries) -> Settings:
    class WithFiles(Settings):
        from_files = entries

    def origin(key: str) -> str:
        entry = entries.get(key)
        return f"{key} in {entry.place}" if entry and entry.in_force else settings_file.variable(key)

    try:
        return WithFiles()
    except ValidationError as error:
        faults = (f"{origin(str(fault['loc'][0]))}: {fault['msg']}" for fault in error.errors())
        raise BadUsage("bad setting " + "; ".join(faults)) from None
