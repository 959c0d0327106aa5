"""What each command takes from the settings files, and `ranksnap settings`, which shows the result."""

import os
from pathlib import Path

from ranksnap import paths, settings_file
from ranksnap.cli.options import AsJson

WRAPPERS = ("run", "mpirun")
_FOR_WRAPPERS = ("home", "node_dir", "node")
"""A wrapper's variables become its job's, and so part of every checkpoint."""
_PRIVATE = ("up", "down", "lab")
_DAEMONS = ("server", "agent")
_CHECKS = ("doctor", "settings")


def configure(command: str) -> None:
    own = settings_file.own_file()
    entries = settings_file.read(own) if own else {}
    settings_file.adopt(entries, ["home"])
    if (system := settings_file.system_file()) and _heeds(command, system):
        entries = settings_file.read(system) | entries
    if command in WRAPPERS:
        settings_file.adopt(entries, _FOR_WRAPPERS)
    elif entries:
        from ranksnap import settings

        settings.check_keys(entries)
        settings_file.adopt(entries, settings.KEYS)
        settings.load()


def _heeds(command: str, system_file: Path) -> bool:
    if command in _DAEMONS:
        return True
    # What `up` starts is an installation of its own. It must not touch the machine's jobs or store.
    if command in _PRIVATE or os.path.exists(paths.home() / "run/server.pid"):
        return False
    # A server's file holds secrets, and must not stop the commands of users who cannot read it.
    return command in _CHECKS or os.access(system_file, os.R_OK)


def show(as_json: AsJson = False) -> None:
    """Check the settings, and print each with where it comes from. Secrets are hidden."""
    from ranksnap import settings
    from ranksnap.cli.output import Table, print_json

    folders = {"home": paths.home, "cache": paths.cache, "tools": paths.tools, "node_dir": paths.node_dir}
    found = settings.load()
    known = found.model_dump(mode="json") | {key: str(folder()) for key, folder in folders.items()}
    rows = []
    for key in settings.KEYS:
        variable = settings_file.variable(key)
        value = known.get(key, os.environ.get(variable) or None)
        if key in settings_file.adopted:
            origin = settings_file.adopted[key].place
        elif os.environ.get(variable):
            origin = variable
        else:
            origin = str(settings.endpoints_file()) if key in found.model_fields_set else "default"
        rows.append((key, "(hidden)" if value and key in settings.SECRETS else value, origin))
    if as_json:
        print_json({key: {"value": value, "from": origin} for key, value, origin in rows})
    else:
        Table(("SETTING", "VALUE", "FROM")).print((key, _typed(value), origin) for key, value, origin in rows)


def _typed(value: object) -> object:
    """As it would be written in the file."""
    return str(value).lower().removesuffix(".0") if isinstance(value, bool | float) else value
