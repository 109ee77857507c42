"""`convert(model, precision="fp8")` on transformers' models and on plain ones."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from fp8_support import only_with_kernels  # noqa: F401
from model_support import FAMILIES, FP8_LOGITS, logits, prompt, tiny_model, token_errors
from support import BF16, F32, assert_same_bits
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs


def switched(model, **options):
    return gs.convert(model, precision="fp8", progress=False, **options)


def backward(model):
    """The FLOPs of each operator."""
    model.set_attn_implementation("eager")  # torch 2.11 cannot count fused attention with grouped queries
    with FlopCounterMode(display=False) as counter:
        model(prompt(model.device), labels=prompt(model.device), use_cache=False).loss.backward()
    return Counter({str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()})


@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
def test_a_model_keeps_its_parameters_and_gets_their_gradients(device, family):
    model = tiny_model(family, device, layers=1)
    plain, parameters = copy.deepcopy(model), dict(model.named_parameters())
    assert switched(model) is model and all(each is parameters[name] for name, each in model.named_parameters())
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert 0.01 < token_errors(logits(model), logits(plain)).median() < 1.5 * FP8_LOGITS
    flops, _ = backward(model), backward(plain)
    assert flops["gemmsmith.fp8_gemm_backward"] == 2 * flops["gemmsmith.fp8_gemm"] > 0
    assert flops["gemmsmith.fp8_experts_backward"] == 2 * flops["gemmsmith.fp8_experts"]
    assert (flops["gemmsmith.fp8_experts"] > 0) == (family != "llama")
    found, expected = (torch.cat([p.grad.flatten() for p in each.parameters()]).float() for each in (model, plain))
    assert torch.cosine_similarity(found, expected, 0) > 0.9  # some tokens choose other experts


def test_the_head_routers_and_ignored_layers_stay(capsys):
    model = gs.convert(tiny_model("llama4_text"), precision="fp8", ignore="layers.0")
    names = [name for name, each in model.named_modules() if isinstance(each, gs.nn.FP8Linear)]
    assert len(names) == 7 and all(name.startswith("model.layers.1.") and "router" not in name for name in names)
    assert "8 layers now train in FP8" in (report := capsys.readouterr().err) and "the output head" in report


def test_ignored_experts_keep_their_own_code():
    model = switched(tiny_model("mixtral", dtype=F32), ignore="layers.0")
    assert [each.mlp.experts.config._experts_implementation for each in model.model.layers] == ["eager", "gemmsmith"]
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_parameters_learn(autocast):
    model, ids, losses = switched(tiny_model("qwen3_moe", dtype=F32, layers=1)), prompt("cpu"), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    for _ in range(8):
        with torch.autocast("cpu", BF16, enabled=autocast):
            losses.append(model(ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]


def test_experts_with_a_gate_of_their_own_run_both_products_in_fp8():
    model = tiny_model("mixtral", layers=1)
    model.model.layers[0].mlp.experts.act_fn = torch.nn.Tanh()
    flops = backward(switched(model))
    assert flops["gemmsmith.fp8_grouped_gemm"] > 0 == flops["gemmsmith.fp8_experts"]


def test_a_model_compiles_whole_and_survives_a_copy():
    model = switched(tiny_model("mixtral", layers=1))
    assert_same_bits(logits(pickle.loads(pickle.dumps(model))), logits(model))
    block, x = model.model.layers[0].mlp, torch.randn(2, 9, 64, dtype=BF16)
    assert_same_bits(torch.compile(block, fullgraph=True, backend="aot_eager")(x).detach(), block(x).detach())


def test_the_trained_model_can_be_quantized_for_inference():
    model = switched(tiny_model("mixtral", layers=1))
    plain = gs.convert(model, scheme="int8", progress=False)
    assert not any(isinstance(each, gs.nn.FP8Linear) for each in plain.modules())


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: torch.nn.Linear(8, 8), {"scheme": "int8"}, "scheme and group_size"),
        (lambda: torch.nn.Linear(8, 8), {"precision": "fp4"}, "precision must be one of fp8"),
        (lambda: torch.nn.Embedding(8, 8), {}, "no torch.nn.Linear"),
        (lambda: gs.convert(torch.nn.Linear(8, 8), progress=False), {}, "no torch.nn.Linear"),
    ],
)
def test_what_cannot_train_in_fp8_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        gs.convert(make(), **{"precision": "fp8"} | options)
