"""What release f291e9e wrote still opens, and gives the results that it gave then. See write_samples.py."""

import csv
import gzip
import importlib
import io
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from moe_support import FP8_ERROR, HALF_ERROR
from promise_support import CALLS, MODULES, SAMPLES, K, M, N, Network, find, logged, one_rank, our_globals, run_command
from support import ACCURATE, BF16, relative_error
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs


def read(name):
    data = (SAMPLES / name).read_bytes()
    return gzip.decompress(data) if name.endswith(".gz") else data


def load(name):
    return pickle.loads(read(name)) if name.endswith(".pkl") else torch.load(io.BytesIO(read(name)), weights_only=False)


EXPECTED = torch.load(io.BytesIO(read("expected.pt.gz")))
TABLE, RECORDING = SAMPLES / "table.json", SAMPLES / "recording.csv"


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def each_of(kind):
    return pytest.mark.parametrize("name", EXPECTED[kind])


def moved(tensors, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tensors)


def assert_near(actual, expected, name=""):
    """A GPU may multiply x unquantized where the reference quantizes it, so only there are 8 bits given leeway."""
    quantizes = ("fp8" in name or "int8" in name) and "_weights" not in name
    limit = ACCURATE if actual.is_cpu else FP8_ERROR if quantizes else HALF_ERROR
    assert actual.dtype == expected.dtype, name
    if expected.is_floating_point():
        assert relative_error(actual.cpu(), expected) < limit, name
    else:
        assert torch.equal(actual.cpu(), expected), name


def assert_computes(module, case, device, name=""):
    assert_near(module(*moved(case["inputs"], device)), case["output"], name)


# Pickles


@each_of("layers")
def test_pickled_layer(device, name):
    layer = load(name)
    assert isinstance(layer, gs.Experts if "experts" in name else gs.nn.Linear | torch.nn.Sequential)
    assert_computes(layer.to(device), EXPECTED["layers"][name], device, name)


@pytest.mark.parametrize("name", ["experts-packed", "linear-fp8"])
def test_allowing_the_public_classes_lets_torch_load_a_layer_safely(name):
    with torch.serialization.safe_globals([gs.Experts, gs.PackedWeight, gs.nn.Linear]):
        layer = torch.load(SAMPLES / f"pickles/{name}.pt", weights_only=True)
    assert_computes(layer, EXPECTED["layers"][f"pickles/{name}.pt"], "cpu")


@pytest.mark.parametrize("name", ["expert-parallel", "tensor-parallel"])
def test_allowing_the_public_classes_lets_torch_load_a_distributed_layer_safely(name):
    allowed = [find("gemmsmith.distributed.ExpertParallel"), find("gemmsmith.distributed.TensorParallel")]
    with torch.serialization.safe_globals([*allowed, gs.Experts, slice]):
        assert type(torch.load(SAMPLES / f"pickles/{name}.pt", weights_only=True)) in allowed


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_version_1_loads_in_place(tmp_path):
    old = load("state_dicts/int4-groups.pt")
    expected = gs.PackedWeight.from_state_dict(old)
    dcp.save(old, checkpoint_id=tmp_path)
    target = gs.PackedWeight.quantize(torch.zeros(expected.shape), "int4", group_size=expected.group_size)
    dcp.load(state := target.state_dict(), checkpoint_id=tmp_path)
    target.load_state_dict(state)
    assert old["header"][0] == 1 and torch.equal(target.dequantize(), expected.dequantize())


@each_of("distributed")
def test_pickled_distributed_layer(name):
    layer = load(name)
    assert type(layer) is find(f"gemmsmith.distributed.{'Expert' if 'expert' in name else 'Tensor'}Parallel")
    with one_rank():
        assert_computes(layer, EXPECTED["distributed"][name], "cpu")


def test_pickled_sorted_pairs():
    pairs = load("pickles/sorted-pairs.pt")
    assert type(pairs) is gs.moe.SortedPairs
    assert all(torch.equal(getattr(pairs, name), each) for name, each in EXPECTED["pairs"].items())


def test_pickled_explanation():
    explanation = load("pickles/explanation.pkl")
    assert type(explanation) is type(gs.explain(M, N, K, device="h100"))
    assert (explanation.instance, str(explanation)) == (EXPECTED["instance"], EXPECTED["explanation"])


@pytest.mark.parametrize("module", MODULES)
def test_pickled_functions_and_classes(module):
    if module == "gemmsmith.transformers":
        pytest.importorskip("transformers")
    for path, value in load(f"pickles/names-{module}.pkl").items():
        assert value is find(path), path


def test_pickles_open_in_a_process_that_has_not_imported_gemmsmith():
    code = """if True:
        import pickle, sys, torch
        for path in sys.argv[1:]:
            pickle.load(open(path, "rb")) if path.endswith(".pkl") else torch.load(path, weights_only=False)
    """
    paths = sorted(path for path in (SAMPLES / "pickles").iterdir() if "transformers" not in path.name)
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


# Packed weights


@each_of("packed")
@pytest.mark.parametrize("way", ["pickle", "from_state_dict", "load_state_dict"])
def test_packed_weight(device, name, way):
    case, state = EXPECTED["packed"][name], torch.load(SAMPLES / f"state_dicts/{name}.pt")
    x, values = case["x"].to(device), case["values"]
    if way == "pickle":
        w = load(f"pickles/packed-{name}.pt").to(device)
    elif way == "from_state_dict":
        w = gs.PackedWeight.from_state_dict(moved(state, device))
    else:
        w = gs.PackedWeight.quantize(x.new_zeros(values.shape), case["format"], group_size=case["group_size"])
        w.load_state_dict(state)
    assert (type(w), w.format, w.group_size, w.dtype) == (gs.PackedWeight, case["format"], case["group_size"], x.dtype)
    assert torch.equal(w.dequantize().cpu(), values)
    output = gs.gemm(x, w) if values.dim() == 2 else gs.grouped_gemm(x.unflatten(0, (len(values), -1)), w)
    assert_near(output, case["output"])


# Models


@each_of("saved")
def test_file_of_nn_save(device, name):
    pytest.importorskip("safetensors")
    model, case = gs.nn.load(Network(), SAMPLES / name, device=device), EXPECTED["saved"][name]
    assert model.first.fast_accum == model.experts.fast_accum == case["fast_accum"]
    assert_computes(model, case, device, name)


def assert_same_logits(model, case, device):
    """Of the typical token, as rounding may send one to another expert."""
    from model_support import FP8_LOGITS, token_errors

    errors = token_errors(model(*moved(case["inputs"], device)).logits, case["output"])
    assert errors.median() < (0.02 if device == "cpu" else FP8_LOGITS)


@each_of("pretrained")
def test_folder_of_save_pretrained(device, name):
    pytest.importorskip("transformers")
    model = find("gemmsmith.transformers.from_pretrained")(SAMPLES / name, device=device)
    assert_same_logits(model, EXPECTED["pretrained"][name], device)


@each_of("models")
def test_pickled_transformers_model(device, name):
    transformers = pytest.importorskip("transformers")
    importlib.import_module("gemmsmith.transformers")  # with scheme=None a pickle only names the plug-in
    for module, attribute in our_globals(read(name)):
        find(f"{module}.{attribute}")
    if {"torch": torch.__version__, "transformers": transformers.__version__} != EXPECTED["versions"]:
        # transformers makes no such promise. Ours holds as long as the same model opens without gemmsmith in it.
        stock = f"{name.partition('-')[0]}-stock.pt.gz"
        try:
            assert_same_logits(load(stock), EXPECTED["models"][stock], "cpu")
        except Exception as error:
            pytest.skip(f"transformers {transformers.__version__} cannot run its own older pickle: {error!r}")
    assert_same_logits(load(name).to(device), EXPECTED["models"][name], device)


# Exported programs


def exported(name, device="cpu"):
    if torch.__version__ < (needed := EXPECTED["versions"]["torch"].partition("+")[0]):
        pytest.skip(f"torch reads no programs of a later release, and these are of {needed}")
    program = torch.export.load(SAMPLES / name)
    return program if device == "cpu" else move_to_device_pass(program, device)


@each_of("exported")
def test_exported_operators(device, name):
    case = EXPECTED["exported"][name]
    results = exported(name, device).module()(*moved(case["inputs"], device))
    for call, outputs in case["output"].items():
        for actual, expected in zip(tree_leaves(results[call]), tree_leaves(outputs), strict=True):
            assert_near(actual, expected, call)


def test_exported_model_with_any_number_of_tokens(device):
    assert_computes(exported("exported/model.pt2", device).module(), EXPECTED["exported_model"], device, "fp8")


def test_exported_backward_pass_still_refuses():
    with pytest.raises(RuntimeError, match="w has no gradient"):
        exported("exported/backward.pt2").module()(EXPECTED["routed"][0])


# The tuned table and the recording


@pytest.mark.parametrize(("query", "instance"), EXPECTED["explained"])
def test_explain_follows_the_table(query, instance):
    with gs.configure(table=TABLE):
        explanation = gs.explain(M, N, K, device="h100", **query)
    assert explanation.instance == instance
    assert "the table" in str(explanation) and "cost model" not in str(explanation)


@pytest.mark.parametrize("name", EXPECTED["choices"])
def test_calls_follow_the_table(pretended, name):
    """`explain` knows neither weight gradients nor the paths of experts, but the log names every choice."""
    with gs.configure(table=TABLE):
        lines = logged(CALLS[name])
    for line, choice in zip(lines, EXPECTED["choices"][name], strict=True):
        assert f" {choice}, chosen by the table" in line


def listed(path, capsys):
    """In the columns that the recording has, as a later release may print more."""
    run_command("gemmsmith", "tune", path, "--list")
    columns = RECORDING.read_text().partition("\n")[0].split(",")
    return [",".join(map(row.get, columns)) for row in csv.DictReader(capsys.readouterr().out.splitlines())]


def test_tune_reads_the_recording(capsys):
    assert listed(RECORDING, capsys) == RECORDING.read_text().splitlines()[1:]


def test_the_recording_can_be_continued(tmp_path, capsys):
    path = shutil.copy(RECORDING, tmp_path)
    with gs.configure(record=path):
        gs.gemm(torch.zeros(3, 8, dtype=BF16), torch.zeros(5, 8, dtype=BF16))
    *old, new = listed(path, capsys)
    assert old == RECORDING.read_text().splitlines()[1:] and new.startswith("gemm,3,5,8,bf16,bf16,")
