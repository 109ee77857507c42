"""The plug-in in the real vLLM engine on a GPU, beside vLLM's own kernels. `-s` prints the errors."""

import contextlib
import importlib.util
import json
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny_checkpoints
import torch
import vllm_engine

from gemmsmith._core.manifest import shipped

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM, and gemmsmith's entry point"),
]

FORMATS = {
    "qwen3_moe": "bf16 f16 fp8_tensor fp8_static fp8_channel fp8_block int8 gptq awq int4_weights mxfp4 nvfp4",
    "deepseek_v3": "bf16 fp8_block fp8_channel awq",
    "gpt_oss": "bf16 mxfp4",
    "llama4": "bf16 fp8_channel fp8_modelopt nvfp4_modelopt",
    "llama": "fp8_tensor fp8_static fp8_channel fp8_block int8 int8_static gptq awq int8_weights",
}
MODES = {
    "served": "qwen3_moe:bf16 qwen3_moe:fp8_block deepseek_v3:fp8_block gpt_oss:mxfp4 llama4:bf16 llama4:fp8_channel "
    "llama:fp8_channel llama:int8",
    "compiled": "gpt_oss:bf16 llama:fp8_static llama:gptq",
    "reloaded": "qwen3_moe:fp8_channel qwen3_moe:awq",
    "exchanged": "qwen3_moe:fp8_block llama4:fp8_channel",
    "padded": "qwen3_moe:fp8_channel qwen3_moe:fp8_block gpt_oss:bf16",
}
CASES = [f"{case}:{mode}" for mode, cases in MODES.items() for case in cases.split()]
CASES += [f"{model}:{format}:eager" for model, formats in FORMATS.items() for format in formats.split()]
INVARIANT_CASES = ["qwen3_moe:fp8_tensor:eager", "qwen3_moe:fp8_block:eager", "qwen3_moe:bf16:eager"]
CASES_PER_PROCESS = 7  # importing vLLM takes longer than a case


def stock_case(case):
    """Exact weights beside 16-bit activations are held to vLLM's error with plain 16-bit weights, its smallest."""
    model, format, _ = case.split(":")
    if format in ("gptq", "awq"):
        format = "f16"
    elif "fp4" in format or format.endswith("_weights"):
        format = "bf16"
    return f"{model}:{format}:eager"


@contextlib.contextmanager
def engines(folder, cases, **variables):
    """Starts the cases in several processes, and gives a function that waits for a case's record."""
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    count = math.ceil(len(cases) / CASES_PER_PROCESS)
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-m", "vllm_engine", folder, *cases[first::count]] for first in range(count))
        processes = [stack.enter_context(subprocess.Popen(command, env=environment)) for command in commands]

        def read(case):
            processes[cases.index(case) % count].wait()
            record = json.loads((folder / f"{case.replace(':', '-')}.json").read_text())
            assert "error" not in record, record["error"]
            return record

        yield read


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    with (
        engines(folder("gemmsmith"), CASES, GEMMSMITH_SERVE="1") as ours,
        engines(folder("stock"), sorted(set(map(stock_case, CASES))), GEMMSMITH_SERVE="0") as stock,
        engines(folder("invariant"), INVARIANT_CASES, GEMMSMITH_SERVE="1", VLLM_BATCH_INVARIANT="1") as invariant,
    ):
        yield SimpleNamespace(ours=ours, stock=stock, invariant=invariant)


def mean_error(model, rows, logprobs):
    """Of the log-probabilities of each row's last tokens."""
    tokens, logprobs = torch.tensor(rows), torch.tensor(logprobs)
    expected = tiny_checkpoints.reference_logits(model, tokens[:, :-1]).log_softmax(2).gather(2, tokens[:, 1:, None])
    return (logprobs - expected[:, -logprobs.shape[1] :, 0]).abs().mean().item()


def errors(model, record):
    continued = [prompt + tokens for prompt, tokens in zip(vllm_engine.SHORT, record["tokens"], strict=True)]
    return mean_error(model, vllm_engine.LONG, record["prompts"]), mean_error(model, continued, record["steps"])


@pytest.mark.parametrize("case", CASES)
def test_the_error_is_no_larger_than_vllms(runs, case):
    model = case.partition(":")[0]
    ours, stock = runs.ours(case), runs.stock(stock_case(case))
    (prompts, steps), (stock_prompts, stock_steps) = errors(model, ours), errors(model, stock)
    print(f"{case}: prompts {prompts:.4f} against {stock_prompts:.4f}, steps {steps:.4f} against {stock_steps:.4f}")
    assert prompts <= 1.1 * stock_prompts
    assert steps <= 1.5 * stock_steps  # an eighth as many tokens, and each engine chooses its own
    assert shipped().instances.keys().isdisjoint(stock["kernels"])
    if not case.endswith("served"):  # the profiler cannot see into the server
        assert shipped().instances.keys() & ours["kernels"]


@pytest.mark.parametrize("case", INVARIANT_CASES)
def test_a_request_gets_the_same_bits_alone_and_in_a_batch(runs, case):
    record = runs.invariant(case)
    assert record["alone"] == record["steps"][0][: len(record["alone"])]
