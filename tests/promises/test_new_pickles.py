"""Pickles that are written now name only public paths, so that private modules stay free to move."""

import pickle

import pytest
import torch
from moe_support import expert_weights
from promise_support import MODULES, SCHEMES, Network, one_rank, our_globals, public, saved, tiny_moe

import gemmsmith as gs
from gemmsmith.distributed import ExpertParallel, TensorParallel


def assert_names_only_public_paths(value):
    names = our_globals(saved(value)) | our_globals(pickle.dumps(value))
    paths = sorted(".".join(each) for each in names)
    assert [path for path in paths if "._" in path] == []


def experts():
    return gs.Experts(**expert_weights(2, 32, 16, "cpu"))


@pytest.mark.parametrize("module", MODULES)
def test_functions_and_classes(module):
    if module == "gemmsmith.transformers":
        pytest.importorskip("transformers")
    values = public(module)
    assert_names_only_public_paths(values)
    assert pickle.loads(pickle.dumps(values)) == values


INSTANCES = {
    "Experts": experts,
    "PackedWeight": lambda: gs.PackedWeight.quantize(torch.randn(8, 32), "int4", group_size=32),
    "Linear": lambda: gs.nn.Linear(*gs.quantize_rowwise(torch.randn(8, 32))),
    "SortedPairs": lambda: gs.moe.sort_pairs(torch.tensor([[0, 1]]), 2),
    "explain": lambda: gs.explain(16, 256, 512, device="h100"),
}


@pytest.mark.parametrize("name", INSTANCES)
def test_instances(name):
    assert_names_only_public_paths(INSTANCES[name]())


@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_distributed_layers(kind):
    with one_rank():
        assert_names_only_public_paths(kind.shard(experts()))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_converted_models(scheme):
    assert_names_only_public_paths(gs.convert(Network(), scheme=scheme, progress=False))


@pytest.mark.parametrize("scheme", [None, "fp8", "int4_weights"])
@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_converted_transformers_models(family, scheme):
    assert_names_only_public_paths(gs.convert(tiny_moe(family), scheme=scheme, progress=False))
