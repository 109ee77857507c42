"""The parts of the serving benchmark that need no engine."""

import pytest
import torch

from benchmarks.serving import engine, model, report


def test_overlapping_kernels_count_once():
    kernels = [(10, 14, "a"), (12, 15, "b"), (12, 13, "c"), (20, 21, "a")]
    assert engine.busy_nanoseconds(kernels) == {"a": 5000, "b": 1000, "c": 0}


@pytest.mark.parametrize("scales", [(16, 256, 1), (16, 2, 1)])
def test_every_format_gets_the_same_weights(scales):
    plain, quantized = torch.nn.Module(), torch.nn.Module()
    plain.weight = torch.nn.Parameter(torch.empty(16, 256, 128))
    quantized.weight = torch.nn.Parameter(torch.empty(16, 256, 128, dtype=torch.float8_e4m3fn))
    quantized.weight_scale = torch.nn.Parameter(torch.empty(scales))
    model.fill(plain)
    model.fill(quantized)
    values = quantized.weight.float() * quantized.weight_scale.repeat_interleave(256 // scales[1], 1)
    assert (values - plain.weight).norm() < 0.04 * plain.weight.norm()


def run(kernels, microseconds, rate, logprob=-3.0):
    return {
        "format": "bf16", "layers": 8, "gpu": "H100", "vllm": "0.26.0", "kernels": kernels, "start_seconds": 30,
        "peak_gib": 10, "log_probabilities": [logprob], "tokens_per_second": {"prefill": rate},
        "microseconds": {"prefill": {"gemm": microseconds - 1, "norm": 1}},
    }  # fmt: skip


def test_the_report_compares_with_the_best_back_end():
    text = report.markdown([run("auto", 300, 50), run("triton", 200, 40), run("gemmsmith", 100, 60)])
    assert "| prefill: GPU µs | 200.0 | 100.0 | 2.00 |" in text and "| prefill: tokens/s | 50.0 | 60.0 | 1.20 |" in text


@pytest.mark.parametrize("logprob", [-4.0, float("nan")])
def test_a_wrong_result_has_no_figure(logprob):
    text = report.markdown([run("auto", 300, 50), run("gemmsmith", 100, 60, logprob)])
    assert "Void" in text and "|" not in text
