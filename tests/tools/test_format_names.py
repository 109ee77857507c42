"""Every function and command that takes a format accepts all of its names, and prints the name that it always has."""

import json

import pytest
import torch
from support import BF16, E4M3, assert_same_bits
from tune_support import work_of

import gemmsmith as gs
from gemmsmith.__main__ import main
from gemmsmith._formats.weights import FORMATS

ALIASES = {  # as docs/formats.md lists them
    "bf16": (),
    "f16": (),
    "fp8_rowwise": ("e4m3", "fp8"),
    "fp8_block": ("block",),
    "int8": ("i8",),
    "int4_weights": ("int4", "packed-int4", "pi4"),
    "int8_weights": ("packed-int8", "pi8"),
    "fp8_weights": ("packed-fp8", "pe4m3"),
    "mxfp4_weights": ("mxfp4",),
    "nvfp4_weights": ("nvfp4",),
}
PRINTED = {  # in the columns weights and dtype of a plain product, as release f291e9e prints them
    "bf16": ("bf16", "bf16"),
    "f16": ("f16", "f16"),
    "fp8_rowwise": ("e4m3", "e4m3"),
    "fp8_block": ("block", "e4m3"),
    "int8": ("int8", "int8"),
    "int4_weights": ("packed-int4", "bf16"),
    "int8_weights": ("packed-int8", "bf16"),
    "fp8_weights": ("packed-fp8", "bf16"),
    "mxfp4_weights": ("mxfp4_weights", "bf16"),
    "nvfp4_weights": ("nvfp4_weights", "bf16"),
}
IN_INSTANCES = {
    "bf16": "_dense_bf16_nt_",
    "f16": "_dense_f16_nt_",
    "fp8_rowwise": "_dense_e4m3_nt_",
    "fp8_block": "_dense_e4m3_nt_",
    "int8": "_dense_i8_nt_",
    "int4_weights": "_dense_bf16_pi4_nt_",
    "int8_weights": "_dense_bf16_pi8_nt_",
    "fp8_weights": "_dense_bf16_pe4m3_nt_",
    "mxfp4_weights": "_dense_bf16_mxfp4_nt_",
    "nvfp4_weights": "_dense_bf16_nvfp4_nt_",
}
SHORT = {
    "int4_weights": "int4",
    "int8_weights": "int8",
    "fp8_weights": "fp8",
    "mxfp4_weights": "mxfp4",
    "nvfp4_weights": "nvfp4",
}
CONVERTED = ["fp8_rowwise", "fp8_block", "int8", *SHORT]
UNKNOWN = ["int3", "fp8-rowwise", "weights"]
HEADER = "operator,m,n,k,weights,dtype,groups,top_k,activation,gated,interleaved,layout,out_dtype,fast_accum,max_sms"
CONFIG = {
    "hidden_size": 256,
    "num_attention_heads": 2,
    "intermediate_size": 384,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}

every_format = pytest.mark.parametrize("name", ALIASES)


def spellings(name):
    return (name, *ALIASES[name])


def refusal(argument, names, spelling):
    """A pattern for the message that names the argument, lists exactly these names, and repeats the wrong one."""
    listed = r"\W+(?:or\W+)?".join(names)
    return rf"{argument} must be (?:one of )?\W?{listed}\W+not '{spelling}'"


def assert_same_states(modules):
    first, *others = (each.state_dict() for each in modules)
    for other in others:
        assert other.keys() == first.keys()
        for key, tensor in first.items():
            assert_same_bits(other[key], tensor)


@pytest.fixture
def printed(capsys):
    """Runs a command, and gives the lines that it prints."""

    def run(*words):
        main(list(map(str, words)))
        return capsys.readouterr().out.splitlines()

    return run


def gemm_line(name):
    return "gemm,8,256,128,{},{},,,,,,,,true,".format(*PRINTED[name])


def config_in(folder, **more):
    (path := folder / "config.json").write_text(json.dumps(CONFIG | more))
    return path


def test_these_are_all_the_names():
    assert {name: each.aliases for name, each in FORMATS.items()} == ALIASES


@pytest.mark.parametrize("name", CONVERTED)
def test_convert(name):
    def converted(spelling):
        torch.manual_seed(0)
        return gs.convert(torch.nn.Linear(128, 8, dtype=BF16), scheme=spelling, progress=False)

    layers = list(map(converted, spellings(name)))
    assert_same_states(layers)
    for layer in layers:
        if name in SHORT:
            assert layer.weight.format == SHORT[name]
        else:
            assert layer.weight.dtype == {"fp8_rowwise": E4M3, "fp8_block": E4M3, "int8": torch.int8}[name]


@pytest.mark.parametrize("spelling", [*UNKNOWN, "bf16", "f16"])
def test_convert_refuses_other_names(spelling):
    with pytest.raises(ValueError, match=refusal("scheme", CONVERTED, spelling)):
        gs.convert(torch.nn.Linear(128, 8), scheme=spelling, progress=False)


@pytest.mark.parametrize("name", SHORT)
def test_packed_weight(name):
    values, scale, w = torch.randint(-8, 8, (4, 64)), torch.tensor([0.5, 1, 2, 4]), torch.randn(4, 64)
    codes, names = values.to(E4M3 if name == "fp8_weights" else torch.int8), (*spellings(name), SHORT[name])
    rounded = [gs.PackedWeight.quantize(w, spelling) for spelling in names]
    assert {each.format for each in rounded} == {SHORT[name]}
    assert_same_states(rounded)
    if "fp4" not in name:  # whose codes have constructors of their own
        given = [gs.PackedWeight(codes, scale, format=spelling) for spelling in names]
        assert given[0].format == SHORT[name] and torch.equal(given[0].dequantize(), values * scale[:, None])
        assert_same_states(given)


@pytest.mark.parametrize("spelling", [*UNKNOWN, "fp8_rowwise", "e4m3", "fp8_block", "i8", "bf16"])
def test_packed_weight_refuses_other_names(spelling):
    with pytest.raises(ValueError, match=refusal("format", SHORT, spelling)):
        gs.PackedWeight(torch.zeros(4, 64, dtype=torch.int8), torch.ones(4), format=spelling)
    with pytest.raises(ValueError, match=refusal("format", SHORT, spelling)):
        gs.PackedWeight.quantize(torch.ones(4, 64), spelling)


@every_format
def test_explain(printed, name):
    expected = gs.explain(512, 1024, 2048, weights=name, device="h100")
    assert IN_INSTANCES[name] in expected.instance and ("blockwise" in expected.instance) == (name == "fp8_block")
    for spelling in spellings(name):
        assert gs.explain(512, 1024, 2048, weights=spelling, device="h100") == expected
        lines = printed("explain", 512, 1024, 2048, "--weights", spelling, "--device", "h100")
        assert lines == str(expected).splitlines()


@every_format
def test_tune_with_a_shape(printed, name):
    for spelling in spellings(name):
        assert printed("tune", "8x256x128", "--weights", spelling, "--list") == [HEADER, gemm_line(name)]


@every_format
def test_tune_with_a_model(printed, tmp_path, name):
    types = f"{PRINTED[name][0]},{'f16' if name == 'f16' else 'bf16'}"
    operator = "linear" if name in ("fp8_rowwise", "fp8_block", "int8") else "gemm"
    expected = [
        HEADER,
        f"{operator},8,256,256,{types},,,,,,,,true,",
        f"{operator},8,768,256,{types},,,,,,,,true,",
        f"experts,8,384,256,{types},4,2,,,,,,true,",
    ]
    for spelling in spellings(name):
        assert printed("tune", config_in(tmp_path), "--m=8", "--weights", spelling, "--list") == expected


@every_format
def test_tune_with_a_csv_file(printed, tmp_path, name):
    for spelling in spellings(name):
        (path := tmp_path / "shapes.csv").write_text(f"m,n,k,weights\n8,256,128,{spelling}\n")
        assert printed("tune", path, "--list") == [HEADER, gemm_line(name)]


@every_format
def test_a_recording(tmp_path, name):
    work = work_of(m=8, n=256, k=128, weights=PRINTED[name][0])
    with gs.configure(record=(path := tmp_path / "run.csv")):
        work.calls[0]()
    assert path.read_text().splitlines() == [HEADER, gemm_line(name)]


@pytest.mark.parametrize("spelling", UNKNOWN)
def test_the_tools_refuse_other_names(capsys, tmp_path, spelling):
    with pytest.raises(ValueError, match=refusal("weights", ALIASES, spelling)):
        gs.explain(8, 8, 8, weights=spelling)
    (path := tmp_path / "shapes.csv").write_text(f"m,n,k,weights\n8,8,8,{spelling}\n")
    with pytest.raises(SystemExit, match="line 2: " + refusal("weights", ALIASES, spelling)):
        main(["tune", str(path), "--list"])
    for words in (
        ["explain", "8", "8", "8"],
        ["tune", "8x8x8", "--list"],
        ["tune", str(config_in(tmp_path)), "--list"],
    ):
        with pytest.raises(SystemExit, match="2"):
            main([*words, "--weights", spelling])
        message = capsys.readouterr().err.splitlines()[-1]
        assert f"--weights: invalid choice: '{spelling}'" in message and all(name in message for name in ALIASES)


def test_a_model_with_int4_weights_and_quantized_activations_is_tuned_as_it_runs_in_16_bits(tmp_path, capsys):
    group = {"weights": {"type": "int", "num_bits": 4}, "input_activations": {"type": "int", "num_bits": 8}}
    path = config_in(
        tmp_path, quantization_config={"quant_method": "compressed-tensors", "config_groups": {"0": group}}
    )
    main(["tune", str(path), "--list"])
    assert {tuple(line.split(",")[4:6]) for line in capsys.readouterr().out.splitlines()[1:]} == {
        PRINTED["int4_weights"]
    }
