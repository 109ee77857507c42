"""The benchmarks that train whole models, with tiny ones."""

import copy
import json
from pathlib import Path

import pytest
import torch
from model_support import VOCABULARY, prompt, tiny_config, tiny_model

import gemmsmith as gs
from benchmarks import fp8_loss, train_model

pytestmark = pytest.mark.slow


def test_the_loss_of_a_mixture_of_experts_tracks_eagers(device):
    batches = train_model.sequences(200 if device == "cuda" else 20, 4, 32, VOCABULARY).to(device)
    ours, eager = (
        torch.tensor(train_model.train(tiny_config("qwen3_moe", layers=1), name, batches).losses)
        for name in ("gemmsmith", "eager")
    )
    assert (ours - eager).abs().max() < 0.1 * (eager[0] - eager[-1])


@pytest.mark.parametrize("scheme", ["int4_weights", "fp8"])
def test_qlora_lowers_the_loss_as_lora_does(scheme):
    pytest.importorskip("peft")
    from benchmarks import qlora

    original, rows = tiny_model("llama", layers=1), prompt("cpu", batch=1).expand(10, -1)
    quantized = gs.convert(copy.deepcopy(original), scheme=scheme)
    plain = torch.tensor(qlora.losses(qlora.dequantized(original, quantized), rows))
    assert (torch.tensor(qlora.losses(quantized, rows)) - plain).abs().max() < 0.1 * (plain[0] - plain[-1])


def test_a_language_model_learns_alike_in_fp8(tmp_path):
    plot_loss = pytest.importorskip("benchmarks.plot_loss")
    (text := tmp_path / "text").write_bytes(Path(fp8_loss.__file__).read_bytes()[:2000])
    sizes = ["--steps", "20", "--layers", "1", "--sequences", "2", "--length", "32"]
    fp8_loss.main([str(text), "--output", str(output := tmp_path / "losses.json"), "--device", "cpu", *sizes])
    plain, fp8 = json.loads(output.read_text())["runs"].values()
    assert plain["losses"] != fp8["losses"] and abs(fp8["held_out"] / plain["held_out"] - 1) < 0.01
    assert fp8["held_out"] < 0.9 * fp8["losses"][0]
    plot_loss.main([str(output), "--out", str(tmp_path / "losses.svg")])
    assert f"fp8: {fp8['held_out']:.4f}" in (tmp_path / "losses.svg").read_text()
