"""The rules that keep the runtime's parts apart, and the checks that fail when two of them disagree."""

import ast
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import raw_manifest
import torch

from gemmsmith._core.installation import ROOT
from gemmsmith._core.instance import families
from gemmsmith._core.manifest import Manifest, shipped
from gemmsmith._dispatch import operator
from gemmsmith._families.gemm import GemmInstance

FAMILIES = {each.family: each for each in families()}

# The manifest


@pytest.fixture(scope="module")
def content():
    return raw_manifest.content()


def load(content, entry):
    return Manifest(json.dumps(content | {"instances": [entry]})).instances[entry.get("name")]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_entry_that_lacks_a_declared_key_is_refused(content, family):
    entry = next(each for each in content["instances"] if each["family"] == family)
    instance = load(content, entry)
    declared = vars(instance).keys() - {"library"}
    assert type(instance) is FAMILIES[family] and declared >= {"name", "archs", "params", "threads", "shared_bytes"}
    for key in declared:
        assert getattr(instance, key) == entry[key]
        with pytest.raises(KeyError, match=key):
            load(content, {name: value for name, value in entry.items() if name != key})


def test_an_unknown_family_is_refused(content):
    with pytest.raises(RuntimeError, match="kernel family 'sparse', which no class"):
        load(content, content["instances"][0] | {"family": "sparse"})


def test_no_default_of_a_class_contradicts_the_manifest(content):
    """A family that has an axis but does not declare it would silently keep its base class's value."""
    for entry in content["instances"]:
        instance = shipped().instances[entry["name"]]
        assert {key: getattr(instance, key, value) for key, value in entry.items()} == entry
        if isinstance(instance, GemmInstance) and "tile_cols" in entry:
            assert instance.result_cols == entry["tile_cols"]


# Planners


@pytest.fixture
def declare(monkeypatch):
    """Makes an operator for a planner. It is not registered, as torch could not forget it again."""
    monkeypatch.setattr(operator, "define", lambda schema, *_: SimpleNamespace(_schema=torch._C.parse_schema(schema)))
    schema = {"inputs": "Tensor x, Tensor w", "options": "bool fast=True", "results": None}
    return lambda planner: operator.Operator("probe", planner, **schema)


@pytest.mark.parametrize(
    "planner",
    [
        pytest.param(lambda request, x, weight, out, fast: None, id="renamed"),
        pytest.param(lambda request, w, x, out, fast: None, id="swapped"),
        pytest.param(lambda request, x, w, out: None, id="short"),
        pytest.param(lambda x, w, out, fast: None, id="no request"),
    ],
)
def test_a_planner_must_have_the_names_of_its_schema(declare, planner):
    declare(lambda request, x, w, out, fast: None)
    with pytest.raises(TypeError, match="the planner of probe must take x, w, out, fast"):
        declare(planner)


# Imports


@pytest.fixture
def lint(tmp_path):
    """Checks the contracts of pyproject.toml on a copy of the runtime, which is tmp_path/gemmsmith."""
    pytest.importorskip("importlinter", reason="needs import-linter, which is in the dev extra")
    shutil.copytree(ROOT / "runtime", tmp_path / "gemmsmith", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    code = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", code, "--no-cache", "--config", ROOT / "pyproject.toml"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    return lambda: subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)


def test_the_imports_point_one_way(lint):
    done = lint()
    assert done.returncode == 0 and " 0 broken" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("module", "statement", "imported"),
    [
        ("_core.plan", "from .._select import choose", "gemmsmith._select.choose"),
        ("_ops.gemm.plan", "from ..moe import route", "gemmsmith._ops.moe.route"),
        ("_tools.info", "import gemmsmith", "gemmsmith"),
    ],
)
def test_an_upward_import_inside_a_function_breaks_a_contract(lint, tmp_path, module, statement, imported):
    with (tmp_path / "gemmsmith" / f"{module.replace('.', '/')}.py").open("a") as file:
        file.write(f"\n\ndef planted():\n    {statement}\n")
    done = lint()
    assert done.returncode == 1 and "BROKEN" in done.stdout, done.stdout + done.stderr
    assert f"gemmsmith.{module} -> {imported} (l." in done.stdout


# Selection


def comparisons_with_a_family(source):
    """The lines that compare `.family`, or anything with a family's name, or that name a family's class."""
    classes, lines = {each.__name__ for each in FAMILIES.values()}, set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            for part in ast.walk(node):
                is_name = isinstance(part, ast.Constant) and part.value in FAMILIES
                if is_name or (isinstance(part, ast.Attribute) and part.attr == "family"):
                    lines.add(part.lineno)
        if classes & {getattr(node, "id", None), getattr(node, "attr", None)}:
            lines.add(node.lineno)
    return sorted(lines)


def test_selection_knows_no_family_by_name():
    found = {
        path.name: comparisons_with_a_family(path.read_text()) for path in (ROOT / "runtime/_select").rglob("*.py")
    }
    assert "choose.py" in found and not {name: lines for name, lines in found.items() if lines}


@pytest.mark.parametrize(
    "source",
    [
        "name == 'wgmma'",
        "name in ('tiled', 'direct')",
        "each.family != SPECIAL",
        "isinstance(each, Direct)",
        "match name:\n    case 'direct': pass",
    ],
)
def test_a_comparison_with_a_family_is_found(source):
    assert comparisons_with_a_family(source) == [source.count("\n") + 1]
