"""The benchmark of a whole model, at tiny sizes."""

import pytest
import torch
from model_support import COMMON, FAMILIES
from support import E4M3, assert_same_bits, relative_error, require_torchs_grouped_mm

from benchmarks import model as benchmark


@pytest.fixture
def models(device):
    require_torchs_grouped_mm(device)
    with torch.no_grad():
        yield benchmark.make_models(COMMON | FAMILIES["qwen3_moe"], 1, device)


def test_each_contender_is_what_its_name_says(models):
    plain = {name: model for name, model in models.items() if name != benchmark.FP8}
    assert [model.config._experts_implementation for model in plain.values()] == list(plain)
    assert len({model.model.layers[0].mlp.experts.down_proj.data_ptr() for model in plain.values()}) == 1
    assert models[benchmark.FP8].model.layers[0].mlp.experts.down.dtype == E4M3


def test_decoding_repeats_the_position_after_the_prompt(device, models):
    for phase in ["decode", "decode, graph"][: 1 + (device == "cuda")]:
        torch.manual_seed(1)
        whole = models["gemmsmith"](torch.randint(COMMON["vocab_size"], (2, 6), device=device)).logits
        torch.manual_seed(1)
        steps = benchmark.steps_of(models, benchmark.Case(phase, 2, 5))
        for step in steps.values():
            assert_same_bits(step().clone(), step())
        assert relative_error(steps["gemmsmith"](), whole[:, -1:]) < 0.005


def test_rates_count_the_new_tokens(models, monkeypatch):
    monkeypatch.setattr(benchmark, "seconds", lambda *_: 0.5)
    results = (benchmark.measure(models, benchmark.Case(phase, 2, 6), 1) for phase in ("prefill", "decode"))
    assert list(benchmark.table(["batched_mm", "gemmsmith"], results))[2:] == [
        "| prefill | 2 | 6 |  | 24 (1.00x) |",
        "| decode | 2 | 6 | 4 (1.00x) | 4 (1.00x) |",
    ]


def test_a_wrong_contender_is_not_timed(models):
    models[benchmark.FP8].model.layers[0].mlp.experts.down_scale.mul_(1e4)
    with pytest.raises(ArithmeticError, match="gemmsmith FP8"):
        benchmark.measure(models, benchmark.Case("prefill", 2, 6), 1)
