"""`python -m gemmsmith explain`, `info` and `--version`."""

import re
import tomllib

import pytest
import torch

import gemmsmith as gs
from gemmsmith.__main__ import main
from gemmsmith._core.device import profile
from gemmsmith._core.installation import ROOT
from gemmsmith._tools import info


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--device h100 --no-fast-accum", {"device": "h100", "fast_accum": False}),
        ("--device a100 --weights packed-int8", {"device": "a100", "weights": "packed-int8"}),
        ("--device mi300x --groups 8 --dtype bf16", {"device": "mi300x", "groups": 8, "dtype": torch.bfloat16}),
    ],
)
def test_explain_prints_what_the_function_gives(capsys, flags, keywords):
    main(["explain", "4096", "7168", "2048", *flags.split()])
    assert capsys.readouterr().out == f"{gs.explain(4096, 7168, 2048, **keywords)}\n"


@pytest.mark.parametrize(
    ("words", "device"),
    [
        (["16x4096x1024", "--device", "H100"], "h100"),
        (["16", "--device", "h100", "4096", "1024"], "h100"),
        (["16X4096\u00d71024", "--device", "NVIDIA A100-SXM4-80GB", "--dtype", "E4M3"], "a100"),
        (["16", "4096", "1024", "--device", "RTX 5090", "--weights", "FP8_rowwise"], "rtx5090"),
    ],
)
def test_explain_takes_shapes_and_names_as_people_write_them(capsys, words, device):
    main(["explain", *words])
    expected = gs.explain(16, 4096, 1024, device=device)
    assert capsys.readouterr().out == f"{expected}\n" and gs.explain(16, 4096, 1024, device=device.upper()) == expected


@pytest.mark.parametrize("sizes", ["16x4096", "1 2 3x4", "16 4096 k"])
def test_explain_needs_three_sizes(sizes):
    with pytest.raises(SystemExit, match="error: the sizes must be M N K"):
        main(["explain", *sizes.split()])


def test_the_package_its_metadata_and_the_command_have_one_version(capsys):
    assert re.fullmatch(r"\d+\.\d+\.\d+\S*", gs.__version__)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "gemmsmith.__version__"}
    with pytest.raises(SystemExit) as end:
        main(["--version"])
    assert (end.value.code, capsys.readouterr().out) == (0, f"gemmsmith {gs.__version__}\n")


def test_explain_names_a_bad_size():
    with pytest.raises(SystemExit, match="error: n must be at least 1"):
        main(["explain", "8", "0", "8"])


def test_info_names_the_compiler_and_the_architectures(capsys):
    main(["info"])
    text = capsys.readouterr().out
    assert re.search(r"compiled by .*(nvcc|clang).* \d+.*\n  (sm_|gfx)\S+: [1-9]\d* instances \(\d+ \w+, ", text)


def test_info_says_why_a_card_has_no_kernels(monkeypatch, tmp_path):
    def card(index):
        if index:
            raise RuntimeError("there are no kernels for T4")
        return profile("a10")

    monkeypatch.setattr(info, "PACKAGE", tmp_path)
    monkeypatch.setattr(info, "card", card)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    _, unbuilt, first, second = info.lines()
    assert "no kernels are built" in unbuilt
    assert re.fullmatch(r"GPU 0: NVIDIA A10 \(72 SMs, 101376 .*\) runs \d+ instances for sm_86", first)
    assert second == "GPU 1: there are no kernels for T4"


@pytest.mark.parametrize(
    ("keywords", "spelled"),
    [
        ({"dtype": torch.int8}, "_i8_"),
        ({"weights": "block", "groups": 8}, "_blockwise"),
        ({"weights": "packed-int4"}, "_bf16_pi4_"),
        ({"weights": "packed-fp8", "dtype": torch.float16}, "_f16_pe4m3_"),
        ({"weights": "int8", "dtype": torch.bfloat16, "m": 1}, "_bf16_i8_"),
        ({"weights": "e4m3", "dtype": torch.bfloat16}, "_dense_e4m3_"),
    ],
)
def test_explain_knows_every_format(keywords, spelled):
    assert spelled in gs.explain(**{"m": 512, "n": 4096, "k": 4096, "device": "h100"} | keywords).instance


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weights int8 --dtype e4m3", "dtype must be int8 or bf16"),
        ("--weights mxfp4 --dtype e4m3", "dtype must be bf16"),
    ],
)
def test_explain_refuses_types_that_no_kernel_takes(flags, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        main(["explain", "8", "8", "8", *flags.split()])
