"""The paths that `checkpoint --include` may name."""

from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

MAX_INCLUDES = 100
MAX_PATH_BYTES = 4095
MAX_INCLUDE_BYTES = 16 * 1024
"""Of all paths together, since every step carries them to every node."""


def _normal(text: str) -> str:
    shown = repr(text if len(text) <= 60 else text[:60] + "...")
    path = PurePosixPath(text)
    if not path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{shown} must be an absolute path with no '..' in it")
    if len(path.parts) == 1:
        raise ValueError("the root folder cannot be included")
    if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in text):
        raise ValueError(f"{shown} must be UTF-8, with no NUL in it")
    if len(text.encode()) > MAX_PATH_BYTES:
        raise ValueError(f"{shown} is longer than {MAX_PATH_BYTES} bytes")
    return "/" + "/".join(path.parts[1:])


def _checked(texts: tuple[str, ...]) -> tuple[str, ...]:
    paths = tuple(dict.fromkeys(map(_normal, texts)))
    if len(paths) > MAX_INCLUDES or sum(len(path.encode()) for path in paths) > MAX_INCLUDE_BYTES:
        raise ValueError(
            f"at most {MAX_INCLUDES} paths, of {MAX_INCLUDE_BYTES} bytes in all, can be included. "
            "Name a folder that holds them"
        )
    return paths


Includes = Annotated[tuple[str, ...], AfterValidator(_checked)]
"""Absolute, normal and each named once. Links are left for the node to follow, among the job's own files."""
