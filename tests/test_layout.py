"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NODE_LIBRARIES = [
    f"node.{name}"
    for name in ["pods", "network", "job_files", "state", "criu", "gpu", "ranks", "sandbox", "linux"]
]
"""Each may import those after it."""
MAY_IMPORT = {
    "model": [],
    "ledger": ["migrations"],
    "storage": ["text_file"],
    "recovery": ["ledger", "storage", "settings"],
    **{name: [*NODE_LIBRARIES[place + 1 :], "paths"] for place, name in enumerate(NODE_LIBRARIES)},
    "node.init": ["node.sandbox", "node.linux"],
    "node.probe": [],
    "node.holder": ["node.linux"],
    "node.trial": ["node.holder.cuda", "node.probe", "node.linux"],
    "node.keeper": [*NODE_LIBRARIES, "paths", "release"],
    "node.agent": [*NODE_LIBRARIES, "paths", "release", "settings", "storage"],
    "activities": [
        *NODE_LIBRARIES,
        *("node.agent", "ledger", "storage", "recovery", "retention", "release", "settings"),
    ],
    "workflows": ["activities"],
    "temporal": [
        *("workflows", "activities", "node.agent", "node.state", "ledger", "storage", "release", "settings"),
        "recovery",
    ],
    "api": ["temporal", "recovery", "ledger", "storage", "retention", "settings", "telemetry"],
}
"""Beside `model`, which all may import."""
KNOW_TEMPORAL = ("activities", "workflows", "temporal", "api")
DETERMINISTIC = {"asyncio", "collections", "contextlib", "dataclasses", "datetime", "functools", "itertools"}


def nodes_of(layer):
    files = list(ROOT.joinpath("ranksnap", *layer.split(".")).resolve().rglob("*.py"))
    assert files
    return (node for file in files for node in ast.walk(ast.parse(file.read_text())))


def imports_among(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def outside(names, allowed):
    return sorted({name for name in names if not f"{name}.".startswith(tuple(f"{a}." for a in allowed))})


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    names = set(imports_among(nodes_of(layer)))
    ours = {name.removeprefix("ranksnap.") for name in names if name.startswith("ranksnap.")}
    assert outside(ours, [layer, "model", *MAY_IMPORT[layer]]) == []
    assert layer in KNOW_TEMPORAL or not any(name.startswith("temporalio") for name in names)


def test_every_part_of_the_node_has_its_place():
    parts = {path.relative_to(ROOT / "ranksnap/node").parts[0] for path in ROOT.glob("ranksnap/node/**/*.py")}
    assert {f"node.{part}" for part in parts - {"__init__.py"}} == {n for n in MAY_IMPORT if "node." in n}


def test_workflows_import_no_client_and_nothing_that_does_io():
    of_temporal = [f"temporalio.{name}" for name in ("workflow", "common", "exceptions")]
    assert (
        outside(imports_among(nodes_of("workflows")), [*DETERMINISTIC, "typing", "ranksnap", *of_temporal])
        == []
    )


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_process_that_outlives_an_upgrade_loads_none_of_our_code_late(layer):
    """It would get the next release's file, and mix that with what it has in memory."""
    functions = (node for node in nodes_of(layer) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    inner = (node for function in functions for node in ast.walk(function))
    assert [name for name in imports_among(inner) if name.startswith("ranksnap")] == []
