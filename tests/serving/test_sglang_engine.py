"""SGLang's whole engine on the GPU, with and without the plug-in, which it must find through its entry point."""

import functools
import http.client
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time

import pytest
import sglang_engine
import torch
from sglang_checkpoints import FORMATS, LAYERS, write_model
from sglang_engine import PROMPT_LENGTH, offline_environment

from gemmsmith._core.manifest import shipped

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang"),
]
MARGIN = 1.1  # of our mean error over that of the stock kernels
SERVER_OPTIONS = """
    --skip-tokenizer-init --attention-backend triton --sampling-backend pytorch --grammar-backend none
    --max-total-tokens 2048 --mem-fraction-static 0.98 --cuda-graph-bs-decode 2 --cuda-graph-bs-prefill 256
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(command, folder, serve):
    environment = os.environ | offline_environment(folder) | {"GEMMSMITH_SERVE": str(int(serve))}
    with (folder / "engine.log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)


class Engine:
    def __init__(self, model, folder, serve, **options):
        arguments = [model, folder, json.dumps({"nccl_port": free_port(), **options})]
        self.folder, self.process = folder, start([sys.executable, sglang_engine.__file__, *arguments], folder, serve)

    def results(self):
        self.process.wait()
        log, results = (self.folder / "engine.log").read_text(), self.folder / "results.json"
        assert results.exists(), log[-4000:]
        return json.loads(results.read_text()) | {"log": log}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: write_model(tmp_path_factory.mktemp("model") / name, name))


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """Takes a format, and gives the results of the stock engine and of ours."""

    @functools.cache
    def serve(name):
        engines = [Engine(model(name), tmp_path_factory.mktemp(f"{name}-{on}-"), on) for on in (False, True)]
        for engine in engines:
            engine.process.wait()
        return [engine.results() for engine in engines]

    return serve


@pytest.fixture(scope="module")
def exact(model):
    """The same weights in transformers and in float32."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        model("bf16"), dtype=torch.float32, experts_implementation="eager"
    ).cuda()


@torch.no_grad()
def mean_errors(results, exact, batches=slice(None)):
    """Of the prompts' tokens, and of the generated ones. Each engine is scored on the tokens that it drew itself."""
    prompts, generated = [], []
    for batch in results["sampled"][batches]:
        tokens = torch.tensor(batch["tokens"], device="cuda")
        expected = exact(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None]).squeeze(2)
        errors = (torch.tensor(batch["logprobs"]) - expected.cpu()).abs()
        prompts.append(errors[:, : PROMPT_LENGTH - 1].flatten())
        generated.append(errors[:, PROMPT_LENGTH - 1 :].flatten())
    return torch.cat(prompts).mean().item(), torch.cat(generated).mean().item()


def distance(first, second):
    """The mean difference of two engines' log-probabilities of the same prompts."""
    a, b = (torch.tensor(each["sampled"][0]["logprobs"])[:, : PROMPT_LENGTH - 1] for each in (first, second))
    return (a - b).abs().mean().item()


def our_kernels(results):
    return {name: count for name, count in results["kernels"].items() if name in shipped().instances}


@pytest.mark.parametrize("name", FORMATS)
def test_generation_agrees_with_the_stock_kernels(name, served, exact):
    stock, ours = served(name)
    bf16 = served("bf16")[0]
    stock_errors, our_errors = mean_errors(stock, exact), mean_errors(ours, exact)
    print(f"\n{name}: prompts and generated against float32: stock {stock_errors}, ours {our_errors}")
    print(f"against bf16: stock {distance(stock, bf16)}, ours {distance(ours, bf16)}; apart {distance(ours, stock)}")
    print(our_kernels(ours))

    for our_error, stock_error in zip(our_errors, stock_errors, strict=True):
        assert our_error <= MARGIN * stock_error
    assert distance(ours, stock) <= MARGIN * 2**0.5 * stock_errors[0]  # as for two independent errors
    if name != "bf16":
        assert distance(ours, bf16) <= MARGIN * distance(stock, bf16)

    linear = 0 if name == "bf16" else 2 * LAYERS  # the routers stay in bfloat16
    assert f"gemmsmith runs {LAYERS} of {LAYERS} expert layers and {linear} of {3 * LAYERS} linear" in ours["log"]
    assert "gemmsmith runs" not in stock["log"] and "chosen by" not in ours["log"]
    assert our_kernels(ours) and not our_kernels(stock)
    assert any("dense" in kernel for kernel in our_kernels(ours)) == bool(linear)
    assert "fused_moe_kernel" in stock["kernels"] and "fused_moe_kernel" not in ours["kernels"]


def test_deterministic_inference_ignores_the_batch(model, tmp_path):
    results = Engine(model("fp8_channel"), tmp_path, True, enable_deterministic_inference=True).results()
    alone, in_company = results["greedy"]
    assert our_kernels(results) and "fused_moe_kernel" not in results["kernels"]
    assert alone["tokens"][0] == in_company["tokens"][0]
    assert alone["logprobs"][0] == in_company["logprobs"][0]


def test_compiled_decoding_runs_on_our_kernels(model, exact, tmp_path):
    results = Engine(model("fp8_channel"), tmp_path, True, enable_torch_compile=True, torch_compile_max_bs=2).results()
    _, compiled = mean_errors(results, exact, batches=slice(1, None))  # the small batch
    eager, _ = mean_errors(results, exact)  # the prompts
    print(f"\nagainst float32: eager {eager}, compiled {compiled}")
    assert compiled <= MARGIN * eager
    assert any("decode" in kernel for kernel in our_kernels(results)) and "fused_moe_kernel" not in results["kernels"]


def test_the_server_answers_on_loopback(model, tmp_path):
    port, log = free_port(), tmp_path / "engine.log"
    options = f"--host 127.0.0.1 --port {port} --nccl-port {free_port()} {SERVER_OPTIONS}".split()
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model("fp8_block"), *options]
    with start(command, tmp_path, serve=True) as server:
        try:
            while "ready to roll" not in log.read_text():
                assert server.poll() is None, log.read_text()[-4000:]
                time.sleep(0.2)
            request = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 8, "ignore_eos": True}}
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", "/generate", json.dumps(request), {"Content-Type": "application/json"})
            assert len(json.load(connection.getresponse())["output_ids"]) == 8
        finally:
            server.terminate()
    assert f"gemmsmith runs {LAYERS} of {LAYERS} expert layers and {2 * LAYERS} of" in log.read_text()
