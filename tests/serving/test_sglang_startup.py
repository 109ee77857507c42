"""Which of SGLang's layers the plug-in leaves alone, and how SGLang's own loader starts it."""

import dataclasses
import importlib.util
import logging
from types import SimpleNamespace

import pytest
import torch
from sglang_checkpoints import fp8

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang", allow_module_level=True)

from sglang_layers import expert_layer, line_for, linear_layer

import gemmsmith as gs
from gemmsmith._core import settings
from gemmsmith._serving import sglang as plugin

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sglang_rank")]


# What stays on SGLang's kernels


def assert_declined(layer, reason):
    scheme = getattr(layer, "scheme", None) or layer.quant_method
    before = layer.quant_method.apply, getattr(getattr(scheme, "runner", None), "fused_func", None)
    line = line_for(layer)
    assert line.startswith("gemmsmith runs 0 of 1 ") and reason in line.partition("stays on SGLang's kernels: ")[2]
    assert before == (layer.quant_method.apply, getattr(getattr(scheme, "runner", None), "fused_func", None))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "situ"}, "the activation situ is unknown"),
        ({"gemm1_clamp_limit": 7.0}, "this clamped form of silu is unknown"),
        ({"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 7.0}, "this clamped form of relu2"),
        ({"no_combine": True, "inplace": False}, "the option no_combine is set"),
        ({"apply_router_weight_on_input": True, "with_bias": True}, "also scales the first bias"),
        ({"quantization": fp8(weight_block_size=[64, 64])}, "blocks of 64 x 64"),
        ({"dtype": torch.float32}, "float32"),
    ],
)
def test_experts_that_are_not_covered(device, options, reason):
    assert_declined(expert_layer(device, **options)[0], reason)


def test_an_option_that_is_new_to_us_is_not_ignored():
    layer, _ = expert_layer("cpu")
    runner = layer.quant_method.runner
    newer = dataclasses.make_dataclass("Config", [("novel", bool, False)], bases=(type(runner.config),))
    runner.config = newer(**vars(runner.config), novel=True)
    assert_declined(layer, "the option novel is set")


def test_a_method_that_bypasses_its_runner_is_not_counted():
    layer, _ = expert_layer("cpu", "fp8_block")
    layer.quant_method.apply = lambda layer, dispatch_output: None
    assert_declined(layer, "Fp8MoEMethod bypasses its MoE runner")


def test_an_exchange_of_tokens_keeps_its_layers(monkeypatch):
    from sglang.srt.layers.moe.utils import MoeA2ABackend

    layer, _ = expert_layer("cpu")
    monkeypatch.setattr("gemmsmith._serving.sglang.experts.get_moe_a2a_backend", lambda: MoeA2ABackend.DEEPEP)
    assert_declined(layer, "tokens are exchanged by deepep")


def test_another_runner_keeps_its_layers():
    from sglang.srt.layers.moe import MoeRunner
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    layer, _ = expert_layer("cpu", "fp8_block")
    layer.quant_method.runner = MoeRunner(MoeRunnerBackend.DEEP_GEMM, layer.moe_runner_config)
    assert_declined(layer, "the MoE runner is deep_gemm")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quantization": None}, "the weights are not quantized"),
        ({"quantization": "int8"}, "the method W8A8Int8LinearMethod is unknown"),
        ({"quantization": fp8(weight_block_size=[64, 64])}, "blocks of 64 x 64"),
        ({"quantization": "compressed_channel", "k": 200}, "aligned to 16 bytes"),
    ],
)
def test_linear_layers_that_are_not_covered(device, options, reason):
    assert_declined(linear_layer(device, **options)[0], reason)


def test_a_gpu_that_has_no_kernels(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("this build has no kernels for the card")

    monkeypatch.setattr(gs.moe, "experts", refuse)
    assert_declined(expert_layer("cpu")[0], "this build has no kernels for the card")


# The hook


@pytest.fixture
def initialize(monkeypatch, caplog, unconfigured):
    """Loads SGLang's plug-ins, runs its hooked `initialize` on a loaded model, and gives the lines that we logged."""
    from sglang.srt import plugins
    from sglang.srt.model_executor.model_runner import ModelRunner

    def run(switch="1", device="cuda", **attributes):
        monkeypatch.setenv("GEMMSMITH_SERVE", switch)
        monkeypatch.setenv("SGLANG_PLUGINS", "gemmsmith")
        monkeypatch.setattr(plugins, "_plugins_loaded", False)
        monkeypatch.setattr(ModelRunner, "initialize", lambda self: None)  # the real one needs a GPU
        plugins.load_plugins()
        model = torch.nn.ModuleList(
            [expert_layer("cpu")[0], linear_layer("cpu", "fp8_block")[0], linear_layer("cpu", None)[0]]
        )
        with caplog.at_level(logging.INFO, plugin.logger.name):
            ModelRunner.initialize(SimpleNamespace(model=model, device=device, **attributes))
        return [record.getMessage() for record in caplog.records if record.name == plugin.logger.name]

    yield run
    plugins.HookRegistry.reset()
    logging.getLogger("gemmsmith").setLevel(logging.NOTSET)


def test_the_entry_point_logs_one_line(initialize):
    assert initialize() == [
        "gemmsmith runs 1 of 1 expert layers and 1 of 2 linear layers; "
        "1 linear layer stays on SGLang's kernels: the weights are not quantized"
    ]
    assert not settings.current().batch_invariant


def test_without_the_switch_nothing_is_hooked(initialize):
    from sglang.srt.plugins import HookRegistry

    assert initialize(switch="0") == []
    assert not HookRegistry._hooks


def test_lora_keeps_every_layer(initialize):
    assert initialize(lora_manager=object()) == [
        "gemmsmith runs no layers; all stay on SGLang's kernels: LoRA is enabled"
    ]


def test_another_kind_of_device_keeps_every_layer(initialize):
    (line,) = initialize(device="xpu")
    assert line.startswith("gemmsmith runs no layers") and line.endswith("the model is not on an NVIDIA GPU")


def test_an_untested_version_keeps_every_layer(initialize, monkeypatch):
    monkeypatch.setattr("sglang.__version__", "0.5.17")
    (line,) = initialize()
    assert line.startswith("gemmsmith runs no layers") and "SGLang 0.5.17 is untested" in line


def test_deterministic_inference_turns_on_the_batch_invariant_mode(initialize, monkeypatch):
    monkeypatch.setattr("sglang.srt.batch_invariant_ops.batch_invariant_ops._batch_invariant_MODE", True)
    initialize()
    assert settings.current().batch_invariant
