"""Every mixture-of-experts family of the installed transformers. docs/models.md lists the exceptions."""

import copy
import re
import warnings
from pathlib import Path

import pytest
import torch
from family_support import MOE_NAME, moe_families, output_of, output_or_skip, tiny_family
from model_support import FP8_LOGITS, token_errors, transformers
from moe_support import FP8_ERROR, HALF_ERROR, routed_tokens
from packaging.version import Version
from support import BF16, assert_same_bits, relative_error

import gemmsmith as gs
import gemmsmith.transformers
from gemmsmith._models import experts_forward, transformers_experts

FAMILIES = moe_families()
PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
SECTION = PAGE.partition("### Model families")[2].partition("\n#")[0]
COUNT, RELEASE = re.search(r"(\d+)\s+in\s+release\s+(\d+\.\d+)", SECTION).groups()


def exceptions():
    """What the plug-in and `convert` do with each family that the manual lists for this release of transformers."""
    found = {}
    for families, plug_in, convert, reason in re.findall(r"^\| (`.*?) \| (.*?) \| (.*?) \| (.*) \|$", SECTION, re.M):
        last = re.search(r"up to transformers (\d+\.\d+)", reason)
        if not last or Version(transformers.__version__).release[:2] <= Version(last[1]).release:
            found |= dict.fromkeys(re.findall(r"`(\w+)`", families), (plug_in, convert))
    return found


def test_the_manual_counts_the_families_and_lists_only_real_ones():
    if not transformers.__version__.startswith(f"{RELEASE}."):
        pytest.skip(f"the manual describes transformers {RELEASE}")
    assert len(FAMILIES) == int(COUNT)
    assert set(exceptions()) < set(FAMILIES)


def experts_in(model):
    return {name: each for name, each in model.named_modules() if transformers_experts.is_experts(each)}


def routed(module, device):
    """Tokens that are large enough to reach the limits of clamped gates."""
    count, hidden, _ = transformers_experts.tensors(module)["down"].shape
    x, ids, weights = routed_tokens(24, hidden, count, 2, device)
    return 4 * x, ids.long(), weights


def exact_result(module, x, ids, weights):
    return copy.deepcopy(module).float()(x.float(), ids, weights.float())


def check_plug_in(eager, expected, device, monkeypatch):
    if not experts_in(eager):
        return "does not apply"
    ours, unfused, around = gs.convert(copy.deepcopy(eager), scheme=None), [], experts_forward._around_own_gate
    monkeypatch.setattr(experts_forward, "_around_own_gate", lambda *args: unfused.append(1) or around(*args))
    calls, experts = [], experts_forward.experts
    monkeypatch.setattr(experts_forward, "experts", lambda *a, **k: calls.append(1) or experts(*a, **k))
    assert token_errors(output_of(ours), expected).median() < 0.02
    assert calls or unfused
    for name, module in experts_in(eager).items():
        if not transformers_experts.is_llama4(module):  # whose own experts take no routing
            inputs = routed(module, device)
            assert relative_error(ours.get_submodule(name)(*inputs), exact_result(module, *inputs)) < 2 * HALF_ERROR
    return "is not fused" if unfused else "is fused"


def check_conversion(eager, expected, device):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours = gs.convert(copy.deepcopy(eager), progress=False)
    assert 0 < token_errors(output_of(ours), expected).median() < 1.5 * FP8_LOGITS
    fused = {name: each for name, each in ours.named_modules() if isinstance(each, gs.nn.QuantizedExperts)}
    for name, layer in fused.items():
        if not transformers_experts.is_llama4(module := eager.get_submodule(name)):
            inputs = routed(module, device)
            assert relative_error(layer(*inputs), exact_result(module, *inputs)) < 2 * FP8_ERROR
    announced = any("stay unquantized" in str(each.message) for each in said)
    assert announced or not experts_in(ours)
    if fused and not experts_in(ours):
        return ours, "converts"
    each = any(isinstance(layer, gs.nn.Linear) and re.search(r"experts\.\w*\d", n) for n, layer in ours.named_modules())
    return ours, "converts each" if each else "leaves them"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_family(device, family, tmp_path, monkeypatch):
    (built := tiny_family(family)).save_pretrained(tmp_path / "16 bits")
    # Only loading gives the types that users have, with some modules in float32.
    eager = type(built).from_pretrained(tmp_path / "16 bits", dtype=BF16, experts_implementation="eager").to(device)
    assert any(re.fullmatch(MOE_NAME, type(each).__name__) for each in eager.modules()), "it must have experts"
    expected = output_or_skip(eager)
    plug_in = check_plug_in(eager, expected, device, monkeypatch)
    ours, conversion = check_conversion(eager, expected, device)
    assert (plug_in, conversion) == exceptions().get(family, ("is fused", "converts"))
    assert ours.num_parameters() == eager.num_parameters()

    ours.save_pretrained(tmp_path)
    again = gemmsmith.transformers.from_pretrained(tmp_path, device=device, dtype=BF16)
    if experts_in(ours):  # loading moves experts in 16 bits to our kernels
        gs.convert(ours, scheme=None)
    assert_same_bits(output_of(again), output_of(ours))
