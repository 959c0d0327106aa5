"""Settings, from `RANKSNAP_*` variables first and then from the file that `ranksnap up` writes."""

import socket
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    JsonConfigSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from ranksnap import paths
from ranksnap.model.errors import BadUsage


def endpoints_file() -> Path:
    """Where `ranksnap up` writes the addresses and the token of the services that it started."""
    return paths.home() / "endpoints.json"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RANKSNAP_", env_ignore_empty=True, frozen=True)

    api: str = "http://127.0.0.1:7480"
    """Where the server listens, and where commands find it."""
    token: str | None = None
    database: str | None = None
    """A `postgresql://` URL. Only the server has it."""
    temporal: str = "127.0.0.1:7233"
    temporal_namespace: str = "default"
    temporal_ui: str | None = None
    store: str = Field(default_factory=lambda: str(paths.home() / "store"))
    """A folder, or a URL such as `s3://bucket/prefix`."""

    node: str = Field(default_factory=socket.gethostname)
    node_address: str | None = None
    """The address at which other nodes reach this one. By default, the one that leads to Temporal."""
    remote_launch: bool = True
    """Whether a user's job on another node may start its part on this one, as `ranksnap mpirun` does."""
    keep_warm_seconds: float = Field(default=0, ge=0)
    """How long a node keeps its newest image, GPU staging files included, for a fast restore there."""

    lease_seconds: float = Field(default=15.0, gt=0)
    gpu_lock_seconds: float = Field(default=10.0, gt=0)
    drain_seconds: float = Field(default=10.0, gt=0)
    step_seconds: float = Field(default=600.0, gt=0)
    """The deadline of each step inside the pause."""
    transfer_seconds: float = Field(default=7200.0, gt=0)
    """The deadline of an upload or a download."""
    degraded_below: float = Field(default=0.9, gt=0, le=1)
    retention_seconds: float = Field(default=300.0, gt=0, allow_inf_nan=False)
    """How often a server looks for checkpoints that a retention policy no longer keeps."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal, and else JSON."""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, JsonConfigSettingsSource(settings_cls, endpoints_file())


def load() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        faults = (f"RANKSNAP_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        raise BadUsage("bad setting " + "; ".join(faults)) from None
