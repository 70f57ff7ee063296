"""Imports run one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

PACKAGE = "declearn_torchdata"
ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / PACKAGE).rglob("*.py"))
}


def imported_by(path: Path) -> Iterator[str]:
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield name if (name := f"{base}.{alias.name}") in FILES else base


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported_by(path)) & FILES.keys() for module, path in FILES.items()}


def is_within(module, *places):
    return any(f"{module}.".startswith(f"{PACKAGE}.{place}.") for place in places)


def test_no_import_goes_round_in_a_circle(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_the_library_does_not_import_its_integrations(imports):
    assert not [
        f"{module} imports {name}"
        for module, names in imports.items()
        if module != PACKAGE and not is_within(module, "integrations", "cli")
        for name in sorted(names)
        if is_within(name, "integrations")
    ]


def test_reading_and_inspecting_a_table_loads_no_heavy_library():
    code = """
import sys
import declearn_torchdata.cli.loading, declearn_torchdata.schema.fitting
from declearn_torchdata.cli.main import app
app(["inspect", "examples/patients.csv", "--x", "age", "--y", "bmi"], standalone_mode=False)
print({"declearn", "opacus", "sklearn", "scipy", "PIL"} & sys.modules.keys())
"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT)
    assert said.splitlines()[-1] == "set()"
