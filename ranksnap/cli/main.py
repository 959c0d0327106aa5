"""The entry point: finds the command, and turns whatever stops it into one line and an exit code."""

import importlib
import os
import sys
from collections.abc import Sequence

import typer

from ranksnap.cli import failure
from ranksnap.model.errors import BadUsage, RanksnapError

# Only the module of the command that was asked for is imported.
_COMMANDS = {
    "run": "run:run",
    "mpirun": "mpirun:mpirun",
    "checkpoint": "operations:checkpoint",
    "restore": "operations:restore",
    "migrate": "operations:migrate",
    "cancel": "operations:cancel",
    "kill": "operations:kill",
    "ls": "jobs:ls",
    "show": "jobs:show",
    "logs": "jobs:logs",
    "rm": "jobs:rm",
    "up": "services:up",
    "down": "services:down",
    "server": "server:server",
    "agent": "agent:agent",
    "setup": "setup:setup",
    "doctor": "doctor:doctor",
    "audit": "audit:app",
    "token": "token:app",
    "lab": "lab:app",
}
_WRAPPERS = ("run", "mpirun")
_INTERRUPTED = 130


def _ranksnap() -> None:
    """Checkpoint and restore multi-node GPU jobs with RDMA on."""


def _app(asked: str) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_ranksnap)
    for name in [asked] if asked in _COMMANDS else _COMMANDS:
        module, attribute = _COMMANDS[name].split(":")
        command = getattr(importlib.import_module(f"ranksnap.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # A wrapped program's options are its own, even where `--` was left out.
            app.command(name, context_settings={"allow_interspersed_args": name not in _WRAPPERS})(command)
    return app


def _dispatch(arguments: Sequence[str]) -> int:
    arguments = arguments or ["--help"]
    try:
        command = typer.main.get_command(_app(arguments[0]))
        code = command.main(arguments, prog_name="ranksnap", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        usage = getattr(getattr(error, "ctx", None), "command_path", "ranksnap")
        message = error.format_message().strip()
        if "\n" in message or not message:
            message = "Missing command"
        raise BadUsage(f"{message.rstrip('.')}. See `{usage} --help`.") from None
    return code if isinstance(code, int) else 0


def main() -> None:
    arguments = sys.argv[1:]
    # httpx loads its own command line wherever it can, which is a sixth of our start-up.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        code = _dispatch(arguments)
    except (KeyboardInterrupt, typer.Abort):
        code = _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 1
    except (RanksnapError, OSError) as error:
        code = failure.report(error, arguments)
    except Exception as error:
        if os.environ.get("RANKSNAP_DEBUG"):
            raise
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        fault = RanksnapError(f"internal error ({summary}). Set RANKSNAP_DEBUG=1 to see where.")
        code = failure.report(fault, arguments)
    sys.exit(code)
