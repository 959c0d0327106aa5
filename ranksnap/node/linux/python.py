"""Starts the programs that every restore waits for. They import only from the standard library."""

import sys
from pathlib import Path

_ROOT = Path(__file__).parents[3]
_START = """import importlib, sys
sys.path.append(sys.argv.pop(1))
importlib.import_module(sys.argv.pop(1) + ".__main__").main()"""


def bare(package: str) -> list[str]:
    """As `python -m`, without `site`, which would run the start-up code of every installed package."""
    return [sys.executable, "-S", "-P", "-c", _START, str(_ROOT), package]
