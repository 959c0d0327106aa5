"""Reads what the verbs library says. Lines of an unknown kind are skipped; bad ones are an error."""

import re
from collections.abc import Iterator, Sequence

from ranksnap.model.errors import StepError
from ranksnap.model.process import Process
from ranksnap.node.ranks.control import Answer, printable

_NAME = r"([!-~]{1,63})"
_NUMBER = r" (\d{1,10})"
_ADDRESS = r"([0-9a-f]{32}|\d{1,5})"
_SHAPES = {
    "fd": r"(\d{1,10})",
    "uses": _NAME + _NUMBER * 2,
    "opened": _NAME,
    "partition": _NAME + _NUMBER * 2,
    "gpu": r"(\d{1,10})",
    "problem": r"(.+)",
    "sent": _ADDRESS + _NUMBER * 3,
    "qp": _NAME + _NUMBER * 2,
    "key": _NAME + _NUMBER * 2,
    "rendezvous": _NAME + _NUMBER * 2,
}


def rows(answers: Sequence[Answer], kind: str) -> Iterator[tuple[Process, str, tuple[int, ...]]]:
    """Each line of one kind: who said it, its first field, and the numbers after that."""
    shape = re.compile(_SHAPES[kind], re.ASCII)
    for answer in answers:
        for line in answer.body.split("\n"):
            word, _, rest = line.partition(" ")
            if word != kind:
                continue
            match = shape.fullmatch(rest)
            numbers = tuple(map(int, match.groups()[1:])) if match else ()
            if not match or any(number >> 32 for number in numbers):
                raise StepError(f"{answer.process}: its verbs library sent a bad line: {printable(line)}")
            yield answer.process, match[1], numbers
