"""The entry point: finds the command, and turns whatever stops it into one line and an exit code."""

import importlib
import itertools
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ranksnap.cli import completion, failure
from ranksnap.cli.configuration import WRAPPERS, configure
from ranksnap.cli.examples import EXAMPLES
from ranksnap.model.errors import BadUsage, RanksnapError

# Only the module of the command that was asked for is imported.
_COMMANDS = {
    "run": "run:run",
    "mpirun": "mpirun:mpirun",
    "checkpoint": "operations:checkpoint",
    "restore": "operations:restore",
    "verify": "operations:verify",
    "migrate": "operations:migrate",
    "drain": "drain:drain",
    "cancel": "operations:cancel",
    "kill": "operations:kill",
    "ls": "jobs:ls",
    "show": "jobs:show",
    "logs": "logs:logs",
    "rm": "jobs:rm",
    "export": "exchange:export",
    "import": "exchange:import_",
    "pin": "retention:pin",
    "unpin": "retention:unpin",
    "recover": "recover:recover",
    "up": "services:up",
    "down": "services:down",
    "server": "server:server",
    "agent": "agent:agent",
    "setup": "setup:setup",
    "doctor": "doctor:doctor",
    "settings": "configuration:show",
    "completion": "completion:completion",
    "audit": "audit:app",
    "retention": "retention:app",
    "token": "token:app",
    "keys": "keys:app",
    "kubernetes": "kubernetes:app",
    "lab": "lab:app",
}
_INTERRUPTED = 130


def _print_version(asked: bool) -> None:
    if asked:
        from ranksnap.release import RUNNING

        print(f"ranksnap {RUNNING.version}")
        raise typer.Exit


def _ranksnap(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Checkpoint and restore multi-node GPU jobs with RDMA on."""


def command_line(asked: str = "") -> TyperGroup:
    """With only the command `asked`, if there is one of that name."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_ranksnap)
    for name in [asked] if asked in _COMMANDS else _COMMANDS:
        module, attribute = _COMMANDS[name].split(":")
        command = getattr(importlib.import_module(f"ranksnap.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # A wrapped program's options are its own, even where `--` was left out.
            app.command(name, context_settings={"allow_interspersed_args": name not in WRAPPERS})(command)
    root = typer.main.get_group(app)
    _add_examples(root, "")
    return root


def _add_examples(command: Any, path: str) -> None:
    if lines := EXAMPLES.get(path):
        # The backspace keeps the paragraph from being wrapped.
        command.epilog = "\n".join(["\b", "Examples:", *(f"  {line}" for line in lines)])
    for name, below in getattr(command, "commands", {}).items():
        _add_examples(below, f"{path} {name}".strip())


def _own(arguments: Sequence[str]) -> list[str]:
    """Without those of a wrapped program, where that decides whose `--help` or `--json` it is."""
    own = list(itertools.takewhile(lambda argument: argument != "--", arguments))
    if {"--help", "--json"}.isdisjoint(own) or own[0] not in WRAPPERS:
        return own
    wrapper = command_line(own[0]).commands[own[0]]
    found = wrapper.make_context(own[0], own[1:], resilient_parsing=True).params
    return own[: len(own) - len(found.get("command") or found.get("arguments") or ())]


def _dispatch(arguments: Sequence[str]) -> int:
    arguments = arguments or ["--help"]
    asked, entries = arguments[0], None
    if os.environ.get(completion.VARIABLE):
        importlib.import_module("typer._completion_classes").completion_init()
    elif asked in _COMMANDS and asked != "completion" and "--help" not in _own(arguments):
        entries = configure(asked)
    try:
        code = command_line(asked).main(arguments, prog_name="ranksnap", standalone_mode=False, obj=entries)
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
        code = failure.report(error, _own(arguments))
    except Exception as error:
        if os.environ.get("RANKSNAP_DEBUG"):
            raise
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        fault = RanksnapError(f"internal error ({summary}). Set RANKSNAP_DEBUG=1 to see where.")
        code = failure.report(fault, _own(arguments))
    sys.exit(code)
