"""An error's message is for people, and can be reworded. No code looks for words in one."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MESSAGE = re.compile(
    r"\bstr\((\w*error|failure|cause|result|self)\)|\.(error|message|note|detail|obstacle)\b"
)
SEARCHES = {"startswith", "endswith", "find", "search", "match", "fullmatch", "findall"}
NOT_OURS_TO_REWORD = {
    "_LOCK_TIMED_OUT",  # the CUDA driver's
    "_NO_CONTEXT",
    "_FULL",  # obstore's
    "_DENIED",
}


def is_words(node):
    match node:
        case ast.Constant(value=str()) | ast.JoinedStr():
            return True
        case ast.Name(id=name):
            return name.isupper() and name not in NOT_OURS_TO_REWORD
        case ast.Tuple(elts=items):
            return any(map(is_words, items))
    return False


def searches_in_messages(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                parts = [node.left, *node.comparators]
            case ast.Call(func=ast.Attribute(attr=name, value=subject)) if name in SEARCHES:
                parts = [subject, *node.args]
            case _:
                continue
        if any(map(is_words, parts)) and any(MESSAGE.search(ast.unparse(part)) for part in parts):
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "source",
    [
        "' is busy with ' in (ended.error or '')",
        "_BUSY not in str(error)",
        "step.note.startswith(('lost', 'gone'))",
        "re.search('busy', cause.message)",
    ],
)
def test_a_search_is_noticed(source):
    assert list(searches_in_messages(source)) == [source]


def test_no_code_looks_for_words_in_a_message():
    files = {
        file.resolve()
        for folder in ("ranksnap", "workflows", "activities")
        for file in (ROOT / folder).rglob("*.py")
    }
    assert len(files) > 100
    assert [(file.name, found) for file in files for found in searches_in_messages(file.read_text())] == []
