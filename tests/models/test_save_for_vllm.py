"""What `save_compressed_tensors` writes is read by vLLM, on its own kernels."""

import importlib.util
import json
import subprocess
import sys

import pytest
import score_with_vllm
import torch
from model_support import logits, prompt, tiny_model

import gemmsmith as gs
from gemmsmith.transformers import save_compressed_tensors

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vllm"),
    pytest.mark.filterwarnings("ignore:.*global scale"),
]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
LIMIT = 0.05  # of the median log-probability, to which quantized activations add about 0.02
# The schemes, and the back ends that they need in a vLLM that was built without Marlin.
USUAL = {"fp8_rowwise": {}, "fp8_block": {}, "int8": {}}
CASES = {
    "llama": USUAL | {"int8_weights": {}, "int4_weights": {}},
    "mixtral": USUAL | {"int4_weights": {"moe_backend": "emulation"}},
}


@pytest.mark.parametrize("family", CASES)
def test_vllm_gives_the_probabilities_of_the_converted_model(tmp_path, family):
    ids, expected = prompt("cpu"), {}
    for scheme, options in CASES[family].items():
        model = gs.convert(tiny_model(family, layers=1, **SIZES), scheme=scheme, progress=False)
        save_compressed_tensors(model, folder := tmp_path / scheme)
        (folder / "request.json").write_text(json.dumps({"prompts": ids.tolist(), "options": options}))
        expected[folder] = logits(model).float().log_softmax(-1)[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
    subprocess.run([sys.executable, score_with_vllm.__file__, *expected], check=True)
    assert [each.read_text() for each in tmp_path.glob("*/error.txt")] == []
    errors = {
        folder.name: (torch.tensor(json.loads((folder / "scores.json").read_text())) - ours).abs().median().item()
        for folder, ours in expected.items()
    }
    print(errors)
    assert max(errors.values()) < LIMIT, errors
