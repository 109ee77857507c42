"""SGLang's whole engine on the GPU, with and without the plug-in, which it must find through its entry point."""

import functools
import importlib.util
import json
import os
import socket
import subprocess
import sys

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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Engine:
    def __init__(self, model, folder, serve):
        self.folder = folder
        command = [sys.executable, sglang_engine.__file__, model, folder, json.dumps({"nccl_port": free_port()})]
        environment = os.environ | offline_environment(folder) | {"GEMMSMITH_SERVE": str(int(serve))}
        with (folder / "engine.log").open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)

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
def mean_errors(results, exact):
    """Of the prompts' tokens, and of the generated ones. Each engine is scored on the tokens that it drew itself."""
    prompts, generated = [], []
    for batch in results["sampled"]:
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
