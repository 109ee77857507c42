"""transformers models on our kernels, beside `experts_implementation="eager"`."""

import copy

import pytest
import torch
from model_support import FAMILIES, PLUGGABLE, VOCABULARY, logits, prompt, tiny_model, token_errors, transformers
from moe_support import HALF_ERROR, routed_tokens
from support import BF16, F16, F32, assert_same_bits, relative_error

import gemmsmith as gs
import gemmsmith.transformers
from gemmsmith._models import experts_forward, transformers_experts

ROUNDING = {BF16: 0.02, F16: 0.0025}  # a few units in the last place


def switched(model):
    model = copy.deepcopy(model)
    if model.config.model_type == "llama4_text":
        return gs.convert(model, scheme=None)
    model.set_experts_implementation("gemmsmith")
    return model


@pytest.fixture
def fused_calls(monkeypatch):
    calls, experts = [], experts_forward.experts
    monkeypatch.setattr(
        experts_forward, "experts", lambda *args, **keywords: calls.append(1) or experts(*args, **keywords)
    )
    return calls


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_token_has_the_logits_of_eager(device, family, dtype, fused_calls):
    """With one layer, both sides route alike."""
    eager = tiny_model(family, device, dtype, layers=1)
    ours = switched(eager)
    for ids in (prompt(device), prompt(device, 1, 1)):
        assert token_errors(logits(ours, ids), logits(eager, ids)).max() < ROUNDING[dtype]
    assert len(fused_calls) == 2

    next(each for each in ours.modules() if transformers_experts.is_experts(each)).down_proj.data.zero_()
    assert token_errors(logits(ours), logits(eager)).median() > 3 * ROUNDING[BF16], "the experts must matter"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_deeper_model_is_as_close_to_float32_as_eager_is(device, family):
    """Rounding can change a token's experts, and so all later tokens: hence short prompts, and the median."""
    eager, ids = tiny_model(family, device, layers=3), prompt(device, 64, 3)
    exact = logits(copy.deepcopy(eager).float(), ids)
    ours, theirs = (token_errors(logits(model, ids), exact).median() for model in (switched(eager), eager))
    assert ours < 1.2 * theirs


@pytest.mark.parametrize("family", PLUGGABLE)
def test_from_pretrained_and_generate(device, tmp_path, family, fused_calls):
    eager = tiny_model(family, device, F16, layers=1)
    eager.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="gemmsmith").to(device)
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = ours.generate(prompt(device, 2, 5), **settings)
    assert len(fused_calls) == 3
    assert token_errors(torch.stack(result.logits, 1), logits(eager, result.sequences)[:, 4:-1]).median() < 0.005


def compare_experts(module, device, ids_past_the_end=False):
    """Values and gradients of an expert module, beside its own forward in float32."""
    x, ids, weights = routed_tokens(40, 64, module.num_experts, 2, device)
    x, ids, probe = x * 4, ids.long(), torch.randn(40, 64, device=device)
    absent = (torch.rand(40, 2, device=device) < 0.3) & ids_past_the_end
    exact = copy.deepcopy(module).float()
    exact.config._experts_implementation = "eager"
    if hasattr(module, "limit"):  # the gradient jumps at a clamp, so rounding decides it for tokens that touch one
        both = torch.einsum("th,tkhn->tkn", x.float(), exact.gate_up_proj[ids]) + exact.gate_up_proj_bias[ids]
        probe[((both.abs() - module.limit).abs() < module.limit / 256).flatten(1).any(1)] = 0
        assert probe.any(1).sum() >= 4 and (both > module.limit).any()
    module.config._experts_implementation = "gemmsmith"
    results = []
    for layer, dtype in ((module, BF16), (exact, F32)):
        tokens, factors = x.to(dtype).detach().requires_grad_(), weights.clone().requires_grad_()
        if layer is module:
            y = layer(tokens, ids.masked_fill(absent, module.num_experts), factors)
        else:
            y = layer(tokens, ids, factors.masked_fill(absent, 0))
        results.append([y, *torch.autograd.grad((y * probe).sum(), [tokens, factors, *layer.parameters()])])
    return [relative_error(ours.detach(), theirs.detach()) for ours, theirs in zip(*results, strict=True)]


def experts_of(family, device, **settings):
    return tiny_model(family, device, layers=1, **settings).model.layers[0].mlp.experts


@pytest.mark.parametrize("family", PLUGGABLE)
def test_experts_and_their_gradients_beside_float32(device, family):
    assert max(compare_experts(experts_of(family, device), device, ids_past_the_end=True)) < 2 * HALF_ERROR


@pytest.mark.parametrize("activation", ["swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "relu2"])
def test_known_activations_are_fused(device, activation, fused_calls):
    module = experts_of("olmoe", device, hidden_act=activation)
    assert compare_experts(module, device, ids_past_the_end=True)[0] < HALF_ERROR
    assert fused_calls


def test_gpt_oss_takes_its_constants_from_the_module(device):
    module = experts_of("gpt_oss", device)
    module.alpha, module.limit = 0.5, 2.0
    assert compare_experts(module, device)[0] < HALF_ERROR


def test_an_unknown_activation_runs_between_our_products(device, fused_calls):
    assert max(compare_experts(experts_of("olmoe", device, hidden_act="mish"), device, True)) < 2 * HALF_ERROR
    assert not fused_calls


def test_a_gate_of_the_models_own_runs_between_our_products(device, fused_calls):
    module = experts_of("gpt_oss", device)

    class Swapped(type(module)):
        def _apply_gate(self, both):
            return both[..., 1::2].tanh() * both[..., ::2]

    module.__class__ = Swapped
    assert max(compare_experts(module, device, ids_past_the_end=True)) < 2 * HALF_ERROR
    assert not fused_calls
    with pytest.raises(ValueError, match=r"0 \(Swapped\) has a gate"):
        gs.convert(torch.nn.Sequential(module))


def test_experts_without_a_gate(device):
    module = experts_of("olmoe", device, hidden_act="relu2")
    module.has_gate, module.up_proj = False, torch.nn.Parameter(module.gate_up_proj[:, :48].clone())
    del module.gate_up_proj
    x, ids, weights = routed_tokens(20, 64, 4, 2, device)
    with torch.no_grad():
        hidden = torch.einsum("tkih,th->tki", module.up_proj[ids].double(), x.double()).relu() ** 2
        expected = torch.einsum("tkhi,tki,tk->th", module.down_proj[ids].double(), hidden, weights.double())
        module.config._experts_implementation = "gemmsmith"
        assert relative_error(module(x, ids, weights), expected) < HALF_ERROR


def test_float32_needs_autocast(device):
    eager = tiny_model("qwen3_moe", device, F32, layers=1)
    ours = switched(eager)
    with pytest.raises(TypeError, match=r"not torch\.float32: load it with dtype=torch\.bfloat16"):
        logits(ours)
    with torch.autocast(device, BF16):
        assert token_errors(logits(ours), logits(eager)).max() < ROUNDING[BF16]


def test_llama4_keeps_its_names_and_so_its_checkpoint():
    eager = tiny_model("llama4_text")
    ours = switched(eager)
    assert list(ours.state_dict()) == list(eager.state_dict())
    assert not hasattr(ours.config, "quantization_config")
    assert_same_bits(logits(switched(ours)), logits(ours))


def test_transformers_own_fp8_experts_get_a_clear_error():
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

    with pytest.raises(ValueError, match=r"gemmsmith\.transformers\.from_pretrained"):
        ALL_FP8_EXPERTS_FUNCTIONS["gemmsmith"](None, None, None, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_those_of_eager(device, family):
    """In float16, as eager's bfloat16 gradient for a sparse mixer is too coarse to judge by."""
    eager, ids = tiny_model(family, device, F16, layers=1), prompt(device)
    ours = switched(eager)
    for model in (eager, ours):
        (model(ids, labels=ids).loss * 1024).backward()
    for (name, actual), expected in zip(ours.named_parameters(), eager.parameters(), strict=True):
        if "mlp" in name or "feed_forward" in name or "embed" in name:
            assert relative_error(actual.grad, expected.grad) < ROUNDING[BF16], name


def losses(model, device):
    """Mixed precision, as in transformers' Trainer. Only the routers and experts learn."""
    learning = [each.requires_grad_() for name, each in model.requires_grad_(False).named_parameters() if "mlp" in name]
    optimizer, generator, history = torch.optim.Adam(learning, 3e-3), torch.Generator().manual_seed(2), []
    successor = torch.randperm(VOCABULARY, generator=generator).to(device)
    for ids in torch.randint(VOCABULARY, (200, 4, 8), generator=generator).to(device):
        with torch.autocast(device, BF16):
            scores = model(ids, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(scores.float().flatten(0, 1), successor[ids].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.detach())
    return torch.stack(history).view(10, 20).mean(1)


@pytest.mark.slow
def test_200_training_steps_track_eager(device):
    eager = tiny_model("qwen3_moe", device, F32, layers=1).train()
    actual, expected = losses(switched(eager), device), losses(eager, device)
    print("losses", actual.tolist(), expected.tolist())
    assert actual[-1] < actual[0] / 4
    assert (actual / expected - 1).abs().max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_a_block_compiles_to_one_graph(device, family, scheme):
    layer = gs.convert(tiny_model(family, device, layers=1), scheme=scheme, progress=False).model.layers[0]
    block = layer.feed_forward if family == "llama4_text" else layer.mlp
    x = torch.randn(2, 9, 64, device=device).to(BF16)
    torch.compiler.reset()
    with torch.no_grad():
        assert_same_bits(torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0], block(x)[0])
