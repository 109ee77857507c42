"""Calls and command lines that worked in release f291e9e still do. Additions pass; removals and changes fail."""

import functools
import importlib
import inspect
import json

import pytest
import torch
from promise_support import SAMPLES, commands_of, find, parser_of

SURFACE = json.loads((SAMPLES / "surface.json").read_text())
parser_of = functools.cache(parser_of)


def each_of(kind):
    return pytest.mark.parametrize("name", SURFACE[kind])


def require(name):
    if name.startswith("gemmsmith.transformers"):
        pytest.importorskip("transformers")


def assert_takes_old_calls(function, released):
    """Annotations are left out, as they name private modules and no call depends on them."""
    now = dict(inspect.signature(function).parameters)
    positional = [name for name, each in now.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    for place, (name, kind, *default) in enumerate(released):
        assert name in now, f"{name} is gone"
        parameter = now.pop(name)
        if kind == "POSITIONAL_OR_KEYWORD":
            assert positional[place : place + 1] == [name], f"{name} has moved"
        else:
            assert parameter.kind.name in (kind, "POSITIONAL_OR_KEYWORD"), f"{name} is of another kind"
        assert default in ([], [repr(parameter.default)]), f"{name} has another default"
    for name, each in now.items():
        assert each.default is not each.empty or each.kind.name.startswith("VAR_"), f"{name} is new and required"


@each_of("all")
def test_exported_names(name):
    require(name)
    module = importlib.import_module(name)
    assert set(SURFACE["all"][name]) <= set(module.__all__) & set(dir(module))


@each_of("signatures")
def test_signatures(name):
    require(name)
    value = find(name)
    for method, released in SURFACE["signatures"][name].items():
        assert_takes_old_calls(getattr(value, method) if method else value, released)
    assert set(SURFACE["properties"].get(name, ())) <= set(dir(value))


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda a, d=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, b=1, *, c=3: None, "c has another default"),
        (lambda a, b=1, *, c=2, d: None, "d is new and required"),
    ],
)
def test_only_additions_pass(function, fault):
    released = [["a", "POSITIONAL_OR_KEYWORD"], ["b", "POSITIONAL_OR_KEYWORD", "1"], ["c", "KEYWORD_ONLY", "2"]]
    if fault is None:
        assert_takes_old_calls(function, released)
    else:
        with pytest.raises(AssertionError, match=fault):
            assert_takes_old_calls(function, released)


def described(argument):
    default = repr(argument.default_value) if argument.has_default_value() else None
    return argument.name, str(argument.real_type), default, argument.kwarg_only, argument.is_write


@each_of("schemas")
def test_schemas(name):
    """Exported programs leave out the arguments that have their defaults, so those cannot change either."""
    old, new = torch._C.parse_schema(SURFACE["schemas"][name]), getattr(torch.ops.gemmsmith, name).default._schema
    before, now = (list(map(described, each.arguments)) for each in (old, new))
    positional = sum(not each.kwarg_only for each in old.arguments)
    assert now[:positional] == before[:positional]
    assert set(before) <= set(now)
    assert all(each.has_default_value() for each in new.arguments if described(each) not in before)
    assert list(map(described, new.returns)) == list(map(described, old.returns))


@each_of("commands")
def test_command_lines(name):
    """Each old value is parsed, so `choices` may give way to a function."""
    program, command = name.split()
    parser, words = parser_of(program), [command, *SURFACE["commands"][name]]
    parser.parse_args(words)
    actions = commands_of(parser)[command]._option_string_actions
    for key, released in SURFACE["flags"].items():
        owner, _, flag = key.rpartition(" ")
        if owner == name:
            assert flag in actions
            assert repr(actions[flag].default) == released["default"], flag
            for values in released["accepts"]:
                parser.parse_args([*words, flag, *values])
