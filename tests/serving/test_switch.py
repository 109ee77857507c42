"""The entry points, which the engines call whether or not the switch is on."""

import importlib.metadata
import os
import subprocess
import sys
import tomllib

import pytest

import _gemmsmith_serve
from gemmsmith._core.installation import ROOT


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
@pytest.mark.parametrize("value", ["", "0"])
def test_without_the_switch_nothing_is_imported(group, value):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, function = project["entry-points"][group]["gemmsmith"].split(":")
    code = f"import sys, {module}; {module}.{function}(); print({{'torch', 'gemmsmith'}} & sys.modules.keys())"
    variables = os.environ | {"GEMMSMITH_SERVE": value}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True) == "set()\n"


def test_another_value_is_refused(monkeypatch):
    monkeypatch.setenv("GEMMSMITH_SERVE", "yes please")
    with pytest.raises(ValueError, match="GEMMSMITH_SERVE must be 0 or 1, not 'yes please'"):
        _gemmsmith_serve.vllm()


def test_an_untested_version_keeps_its_kernels(monkeypatch):
    from gemmsmith._serving import vllm

    warnings = []
    monkeypatch.setenv("GEMMSMITH_SERVE", "1")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.31.0")
    monkeypatch.setattr(vllm.log, "warning", lambda text, *values: warnings.append(text % values))
    _gemmsmith_serve.vllm()
    assert warnings == [
        "gemmsmith runs no layers; all stay on vLLM's kernels: vLLM 0.31.0 is untested, unlike 0.26 and 0.36"
    ]
