"""`ranksnap completion`."""

from typing import Annotated, Literal

import typer

VARIABLE = "_RANKSNAP_COMPLETE"
"""Set by the shell's script when it asks for completions."""


def completion(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="bash|zsh|fish")],
) -> None:
    """Print the script that makes a shell complete commands and options."""
    from typer._completion_shared import get_completion_script

    print(get_completion_script(prog_name="ranksnap", complete_var=VARIABLE, shell=shell))
