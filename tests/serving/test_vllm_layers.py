"""The plug-in in an installed vLLM's own models and loaders, on CPU tensors. .ci/vllm runs these for each version."""

import functools
import importlib.util
import logging
import os
import subprocess
import sys
import typing
from dataclasses import replace

import pytest
import torch

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM; .ci/vllm installs it", allow_module_level=True)
if torch.cuda.is_available():
    pytest.skip("pretends to have a GPU; test_vllm_engine.py uses the real one", allow_module_level=True)

import tiny_checkpoints
import vllm_on_cpu
import vllm_support
from vllm.config.parallel import All2AllBackend
from vllm.model_executor.layers import fused_moe

from gemmsmith import moe
from gemmsmith._core import settings
from gemmsmith._serving import coverage
from gemmsmith._serving.coverage import Declined
from gemmsmith._serving.vllm import hooks, linear_layers, register, weight_only
from gemmsmith._serving.vllm.model import take_over

pytestmark = pytest.mark.slow

build_experts = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE  # 0.36 renamed it
TOKENS = torch.randint(3, tiny_checkpoints.VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))
# At once, because vLLM's transformers back end changes transformers' classes for good.
EXPECTED = {name: tiny_checkpoints.reference_logits(name, TOKENS[:1])[0] for name in tiny_checkpoints.MODELS}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda model, format: tiny_checkpoints.write(tmp_path_factory.mktemp(model), model, format))


@pytest.fixture
def lines(monkeypatch):
    """The plug-in's lines in vLLM's log."""
    logged = []
    monkeypatch.setattr(
        logging.getLogger("vllm.gemmsmith"), "handle", lambda record: logged.append(record.getMessage())
    )
    return logged


def error(logits, expected):
    """Of the median token, since rounding sends a few tokens to other experts."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


def bound(format):
    """The weights are exact, so only the activations' rounding counts: to 8 bits, or to 16."""
    return 0.06 if format.startswith("fp8") or format in ("int8", "int8_static") else 0.012


def assert_right(model, config, name, format):
    assert error(vllm_on_cpu.logits(model, config, TOKENS[0]), EXPECTED[name]) < bound(format)


def cases(text):
    return [tuple(each.split(":")) for each in text.split()]


@pytest.mark.parametrize(
    ("name", "format"),
    [("qwen3_moe", format) for format in tiny_checkpoints.FORMATS if format != "int8_static"]
    + cases("deepseek_v3:bf16 deepseek_v3:fp8_block deepseek_v3:awq gpt_oss:bf16 gpt_oss:mxfp4")
    + cases("llama4:bf16 llama4:fp8_channel llama4:fp8_modelopt llama4:nvfp4_modelopt")
    + cases("llama:fp8_static llama:fp8_block llama:int8_static llama:gptq"),
)
def test_a_model_agrees_with_transformers(checkpoint, lines, name, format):
    model, config = vllm_on_cpu.load(checkpoint(name, format))
    assert_right(model, config, name, format)
    [line] = lines
    reasons = line.split("; ")[1:]
    if format in ("bf16", "f16") or name == "gpt_oss":
        assert [reason.partition(": ")[2] for reason in reasons] == ["16-bit weights are left to cuBLAS"]
    else:
        assert not reasons


def test_the_transformers_back_end(checkpoint, lines):
    vllm_support.register_class("TransformersMoEForCausalLM")
    model, config = vllm_on_cpu.load(checkpoint("qwen3_moe", "fp8_channel"), model_impl="transformers")
    assert "2 of 2 expert" in lines[0]
    assert_right(model, config, "qwen3_moe", "fp8_channel")


def test_weights_quantized_while_loading(checkpoint, lines):
    model, config = vllm_on_cpu.load(checkpoint("qwen3_moe", "bf16"), quantization="fp8")
    assert "2 of 2 expert" in lines[0] and "6 of 6 linear" in lines[0]  # vLLM quantizes the gates too
    logits = vllm_on_cpu.logits(model, config, TOKENS[0])
    assert error(logits, EXPECTED["qwen3_moe"]) < 2 * bound("fp8")  # the weights round too


@pytest.mark.parametrize("mode", ["exchanged", "padded"])
@pytest.mark.parametrize(
    ("name", "format"),
    cases("gpt_oss:bf16 llama4:fp8_channel qwen3_moe:fp8_block qwen3_moe:fp8_static qwen3_moe:int8 qwen3_moe:gptq"),
)
def test_tokens_from_an_exchange(checkpoint, name, format, mode):
    model, config = vllm_on_cpu.load(checkpoint(name, format))
    vllm_support.pretend_an_exchange(model, mode, tokens=32)
    assert_right(model, config, name, format)


def test_two_ranks_equal_one(checkpoint, tmp_path):
    runs = {
        f"{parallelism}:{checkpoint(name, format)}": (parallelism, name, format)
        for parallelism, name, format in cases(
            "tensor:gpt_oss:mxfp4 tensor:deepseek_v3:fp8_block tensor:qwen3_moe:awq tensor:llama4:bf16 "
            "expert:gpt_oss:bf16 expert:qwen3_moe:fp8_channel expert:qwen3_moe:nvfp4 "
            "data:qwen3_moe:fp8_block data:llama4:fp8_channel data:qwen3_moe:gptq"
        )
    }
    torch.save(TOKENS, tmp_path / "tokens.pt")
    command = [sys.executable, "-m", "vllm_rank", tmp_path, *runs]
    variables = os.environ | {"WORLD_SIZE": "2", "RENDEZVOUS": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen(command, env=variables | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for case, (parallelism, name, format) in runs.items():
        model, config = vllm_on_cpu.load(checkpoint(name, format))
        for rank, result in enumerate(results):
            alone = vllm_on_cpu.logits(model, config, TOKENS[rank if parallelism == "data" else 0])
            assert error(result[case], alone) < bound(format), (parallelism, name, format, rank)


@pytest.mark.parametrize(
    ("name", "format"),
    cases("qwen3_moe:fp8_static qwen3_moe:bf16 gpt_oss:mxfp4 qwen3_moe:awq llama:int8_static llama:nvfp4_modelopt"),
)
def test_weights_reload_in_place(checkpoint, name, format):
    from safetensors.torch import load_file
    from vllm import envs
    from vllm.model_executor.model_loader import reload

    vars(envs).pop("VLLM_RELOAD_MODE", None)  # which the packed layers of an earlier test have set
    model, config = vllm_on_cpu.load(checkpoint(name, format))
    before = vllm_on_cpu.logits(model, config, TOKENS[0])
    addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    vllm_support.erase_projections(model)
    assert not error(vllm_on_cpu.logits(model, config, TOKENS[0]), before) < 0.2
    weights = load_file(checkpoint(name, format) / "model.safetensors").items()
    with vllm_on_cpu.set_current_vllm_config(config):
        if hasattr(reload, "start_reload"):  # 0.36 has two ways, and chooses
            reload.start_reload(model)
            model.load_weights(weights)
            reload.finish_reload(model, config.model_config, torch.device("cpu"))
        else:
            reload.initialize_layerwise_reload(model)
            model.load_weights(weights)
            reload.finalize_layerwise_reload(model, config.model_config)
    assert torch.equal(vllm_on_cpu.logits(model, config, TOKENS[0]), before)
    assert {name: parameter.data_ptr() for name, parameter in model.named_parameters()} == addresses


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_experts_run_on_the_loaded_tensors(checkpoint, monkeypatch, format):
    model, config = vllm_on_cpu.load(checkpoint("qwen3_moe", format))
    seen, experts = [], moe.experts
    monkeypatch.setattr(moe, "experts", lambda *given, **options: seen.extend(given[3:5]) or experts(*given, **options))
    vllm_on_cpu.logits(model, config, TOKENS[0])
    held = [w for layer in vllm_support.expert_layers(model) for w in (layer.w13_weight, layer.w2_weight)]
    assert len(seen) == 4 and all(given is own for given, own in zip(seen, held, strict=True))


def test_packing_frees_the_loaded_tensors(checkpoint):
    model, _ = vllm_on_cpu.load(checkpoint("qwen3_moe", "gptq"))
    for layer in vllm_support.expert_layers(model):
        packed = {each.data_ptr() for weight in layer.quant_method.packed for each in weight.buffers()}
        assert {each.data_ptr() for name, each in layer.named_parameters() if "bias" not in name} == packed


def test_latent_attention_still_finds_the_type_of_packed_weights(checkpoint):
    """vLLM reads it for each prompt that continues from the cache, and leaves the tokens alone if it is uint8."""
    model, config = vllm_on_cpu.load(checkpoint("deepseek_v3", "nvfp4_modelopt"))
    weight = model.model.layers[0].self_attn.kv_b_proj.weight
    assert (weight.dtype, weight.untyped_storage().nbytes()) == (torch.uint8, 0)
    assert_right(model, config, "deepseek_v3", "nvfp4_modelopt")


@pytest.mark.parametrize(
    ("name", "format"), cases("deepseek_v3:fp8_static deepseek_v3:int8 deepseek_v3:awq gpt_oss:bf16")
)
def test_a_block_traces_once_for_every_number_of_tokens(checkpoint, monkeypatch, name, format):
    """vLLM compiles without guards, so nothing may depend on the number of tokens."""
    monkeypatch.setattr(linear_layers, "compiles", lambda _: True)  # vLLM's own compiler needs CUDA
    model, config = vllm_on_cpu.load(checkpoint(name, format))
    block, graphs = model.model.layers[0].mlp, []
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for tokens in (9, 2, 70):
        x = torch.randn(tokens, tiny_checkpoints.HIDDEN).to(config.model_config.dtype)
        torch._dynamo.mark_dynamic(x, 0)
        with vllm_on_cpu.running(config, tokens):
            traced = compiled(x)
        with vllm_on_cpu.running(config, tokens):
            assert torch.equal(traced, block(x))
    assert len(graphs) == 1
    if format == "fp8_static":  # vLLM's quantizer stays in the graph, where its compiler can fuse it
        assert "gemmsmith.gemm" in graphs[0].code and "gemmsmith.linear" not in graphs[0].code


def test_the_compile_cache_tells_which_layers_are_ours(checkpoint):
    from vllm import envs

    keys = []
    for backend in ("auto", "triton"):
        vllm_on_cpu.load(checkpoint("qwen3_moe", "bf16"), moe_backend=backend)
        keys.append(envs.compile_factors()["GEMMSMITH_SERVE"])
    assert keys[0] != keys[1]


def test_the_batch_invariant_switch_is_ours_too(checkpoint, monkeypatch, unconfigured):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, config = vllm_on_cpu.load(checkpoint("deepseek_v3", "fp8_tensor"))
    assert settings.current().batch_invariant
    layer, x = model.model.layers[0].mlp.down_proj, torch.randn(3, tiny_checkpoints.INNER).bfloat16()
    with vllm_on_cpu.running(config, 3):  # and vLLM keeps our kernel, instead of dequantizing the weights
        assert torch.equal(layer(x)[0], layer.quant_method.fp8_linear.apply_weights(layer, x))


@pytest.mark.parametrize(
    ("options", "kinds", "reason"),
    [
        ({"enable_lora": True}, ["expert", "linear"], "LoRA is enabled"),
        ({"cpu_offload_gb": 1}, ["expert", "linear"], "weights are offloaded to the host"),
        ({"moe_backend": "triton"}, ["expert"], "--moe-backend is triton"),
        ({"linear_backend": "cutlass"}, ["linear"], "--linear-backend is cutlass"),
        ({}, ["expert", "linear"], "there are no kernels for this GPU"),
    ],
)
def test_what_is_not_covered_stays_with_vllm(checkpoint, lines, monkeypatch, options, kinds, reason):
    def refuse(*_):
        raise Declined(reason)

    if not options:
        monkeypatch.setattr(coverage, "require_gpu_kernels", refuse)
    model, _ = vllm_on_cpu.load(checkpoint("qwen3_moe", "fp8_channel"), **options)
    layer = model.model.layers[0]
    kernels = {
        "expert": layer.mlp.experts.routed_experts.quant_method.moe_kernel.fused_experts,
        "linear": layer.self_attn.o_proj.scheme.fp8_linear,
    }
    [line] = lines
    for kind, kernel in kernels.items():
        assert type(kernel).__module__.startswith("vllm." if kind in kinds else "gemmsmith.")
        assert (f"{kind} layers stay on vLLM's kernels: {reason}" in line) == (kind in kinds)


def test_weights_in_activation_order_stay_with_vllm(checkpoint):
    model, _ = vllm_on_cpu.load(checkpoint("qwen3_moe", "int4_weights"))
    scheme = model.model.layers[0].self_attn.o_proj.scheme
    scheme.has_g_idx = True  # vLLM's kernels for them cannot load on the CPU
    with pytest.raises(Declined, match="activation order"):
        weight_only.reader_for(scheme)


def extra_experts(config, inner=64, **options):
    """Two experts that the plug-in has not seen."""
    with vllm_on_cpu.set_current_vllm_config(config):
        return build_experts(2, 1, 128, inner, params_dtype=torch.bfloat16, prefix="extra", **options)


def line_for(config, *modules):
    with vllm_on_cpu.set_current_vllm_config(config):
        return take_over(torch.nn.Sequential(*modules), config)


def assert_declined(config, runner, reason, *beside):
    method = runner.routed_experts.quant_method
    before = type(method), dict(vars(method))
    assert f"1 expert layer stays on vLLM's kernels: {reason}" in line_for(config, runner, *beside)
    assert (type(method), vars(method)) == before


@pytest.fixture(scope="module")
def loaded_config(checkpoint):
    return vllm_on_cpu.load(checkpoint("llama", "fp8_block"))[1]


@pytest.fixture
def config(loaded_config):
    loaded_config.compilation_config.static_forward_context.pop("extra", None)  # vLLM refuses a name twice
    return loaded_config


def test_blocks_that_vllm_has_divided_stay_with_it(config):
    if not hasattr(fused_moe, "FusedMoEFactory"):
        pytest.skip("0.26 refuses a slice that ends inside a block")
    runner = extra_experts(config, inner=192, quant_config=config.quant_config)
    assert_declined(config, runner, "the scales are for blocks of 64 x 64")


def test_uninitialized_padding_stays_with_vllm(config, monkeypatch):
    """0.36 pads 16-bit experts for FlashInfer, and clears the padding only while it converts them for that."""
    monkeypatch.setattr(fused_moe.UnquantizedFusedMoEMethod, "maybe_roundup_sizes", lambda *_: (128, 64))
    assert_declined(config, extra_experts(config, inner=48), "the weights have padding")


@pytest.mark.parametrize("backend", typing.get_args(All2AllBackend))
def test_only_known_exchanges_reach_our_experts(config, backend):
    runner = extra_experts(config)
    parallel = runner.moe_config.moe_parallel_config
    runner.moe_config.moe_parallel_config = replace(parallel, use_ep=True, dp_size=2, all2all_backend=backend)
    layouts = dict.fromkeys(["allgather_reducescatter", "deepep_high_throughput"], "Standard")
    layouts |= dict.fromkeys(["deepep_low_latency", "nixl_ep"], "BatchedExperts")
    if backend not in layouts:
        return assert_declined(config, runner, f"gemmsmith cannot take tokens from {backend}")
    assert "1 of 1 expert" in line_for(config, runner)
    assert runner.routed_experts.quant_method.experts_cls.activation_format().name == layouts[backend]


def test_elastic_expert_parallelism_stays_with_vllm(config, monkeypatch):
    runner = extra_experts(config)
    monkeypatch.setattr(config.parallel_config, "enable_elastic_ep", True)
    assert_declined(config, runner, "expert parallelism is elastic")


def test_a_wrapped_model_with_kernels_of_its_own_stays_with_vllm(config):
    inner = type("LanguageModel", (torch.nn.Module,), {"__module__": "vllm.models.nemotron_h.nvidia.model"})
    assert_declined(config, extra_experts(config), "LanguageModel has kernels of its own", inner())


def clamped(gate, up, limit, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


F = torch.nn.functional
ACTIVATIONS = [
    ("silu", {}, lambda h: F.silu(h[:, :64]) * h[:, 64:]),
    ("silu", {"swiglu_limit": 0.5}, lambda h: clamped(h[:, :64], h[:, 64:], 0.5)),
    ("gelu", {}, lambda h: F.gelu(h[:, :64]) * h[:, 64:]),
    ("gelu_tanh", {}, lambda h: F.gelu(h[:, :64], approximate="tanh") * h[:, 64:]),
    ("relu2_no_mul", {}, lambda h: h.relu() ** 2),
    ("silu_no_mul", {}, F.silu),
    ("swigluoai", {}, lambda h: clamped(h[:, 0::2], h[:, 1::2], 7, 1.702, 1)),
    (
        "swigluoai_uninterleave",
        {"swiglu_limit": 0.5, "swiglu_alpha": 1.5, "swiglu_beta": 1.0},
        lambda h: clamped(h[:, :64], h[:, 64:], 0.5, 1.5, 1),
    ),
    ("swiglustep", {}, None),
    ("swigluoai_uninterleave", {"swiglu_limit": 0.5, "swiglu_alpha": 1.5, "swiglu_beta": 0.5}, None),
]


@pytest.mark.parametrize(("activation", "constants", "formula"), ACTIVATIONS)
def test_activations(config, activation, constants, formula):
    if activation.endswith("no_mul") and hasattr(fused_moe, "FusedMoEFactory"):
        constants = {"ckpt_names": ("up_proj", "down_proj", None)}
    runner = extra_experts(config, activation=activation, **constants)
    if formula is None:
        return assert_declined(config, runner, f"gemmsmith lacks the activation {activation}")
    assert "1 of 1 expert" in line_for(config, runner)
    layer, x = runner.routed_experts, torch.randn(5, 128).bfloat16()
    gate_up, down = (w.data.normal_(std=0.1).float()[1] for w in (layer.w13_weight, layer.w2_weight))
    layer.quant_method.process_weights_after_loading(layer)
    y = layer.forward_modular(x, torch.ones(5, 1), torch.ones(5, 1, dtype=torch.int32))
    assert error(y.float(), formula(x.float() @ gate_up.T) @ down.T) < 0.01


def test_a_missing_hook_is_found_at_start_up(lines, monkeypatch):
    monkeypatch.delattr(hooks.BaseRouter, "_compute_routing")
    register()
    [line] = lines
    assert line.startswith("gemmsmith runs no layers") and "_compute_routing" in line
