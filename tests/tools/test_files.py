"""What holds for every file that is read or written: limits of size, modes and failures."""

import contextlib
import os
import resource
import shutil
import stat

import pytest
import torch
from support import BF16, SAMPLES

import gemmsmith as gs
from gemmsmith.__main__ import main
from gemmsmith._core import plan
from gemmsmith._core.files import MAX_TEXT_BYTES

READERS = {
    "shapes.csv": lambda path: main(["tune", str(path), "--list"]),
    "config.json": lambda path: main(["tune", str(path), "--list"]),
    "table.json": lambda path: gs.configure(table=path),
    "recording.csv": lambda path: gs.configure(record=path),
}


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_is_refused_by_its_size(tmp_path, name):
    (path := tmp_path / name).touch()
    os.truncate(path, 1 << 40)  # which takes no room on the disk, and fits in no memory
    with pytest.raises((ValueError, SystemExit), match=f"{name} is larger than 64 MiB"):
        READERS[name](path)


def test_a_file_of_the_largest_size_is_read(tmp_path):
    (path := tmp_path / "table.json").write_bytes((SAMPLES / "table-v1.json").read_bytes().ljust(MAX_TEXT_BYTES))
    with gs.configure(table=path):
        assert "the table" in str(gs.explain(16, 512, 256, device="h100"))


@pytest.mark.parametrize("name", ["config.json", "table.json"])
def test_json_that_nests_too_deeply_is_refused(tmp_path, name):
    (path := tmp_path / name).write_text("[" * 200_000)
    with pytest.raises((ValueError, SystemExit), match="not JSON"):
        READERS[name](path)


@pytest.mark.parametrize("setting", ["table", "record"])
def test_configuring_the_same_file_again_makes_no_new_plan(tmp_path, monkeypatch, setting):
    def call():
        with gs.configure(**{setting: path}):
            gs.gemm(x, x)

    x, path = torch.ones(4, 16, dtype=BF16), tmp_path / "file"
    if setting == "table":
        shutil.copy(SAMPLES / "table-v1.json", path)
    monkeypatch.setattr(plan, "_plans", {})
    for _ in range(1000):
        call()
    assert len(plan._plans) == 1

    path.write_text(path.read_text().replace('"m": 16', '"m": 17') if setting == "table" else "")
    call()
    assert len(plan._plans) == 2
    assert setting == "table" or path.read_text().count("gemm,4,4,16") == 1


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def save_module(folder):
    gs.nn.save(torch.nn.Linear(256, 256), folder / "model.safetensors")


def save_compressed_tensors(folder):
    transformers = pytest.importorskip("transformers")
    from gemmsmith.transformers import save_compressed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).bfloat16()
    save_compressed_tensors(gs.convert(model, progress=False), folder)


every_writer = pytest.mark.parametrize(
    "save", [save_module, pytest.param(save_compressed_tensors, marks=pytest.mark.slow)]
)


@every_writer
def test_saving_keeps_a_files_mode_and_gives_a_new_one_the_usual(tmp_path, save):
    save(tmp_path)
    (tmp_path / "other").touch()
    path = tmp_path / "model.safetensors"
    assert mode_of(path) == mode_of(tmp_path / "other")
    path.chmod(0o664)
    save(tmp_path)
    assert mode_of(path) == 0o664


@contextlib.contextmanager
def full_disk():
    """No file can grow past 4 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@every_writer
def test_a_failed_write_is_an_os_error_and_loses_nothing(tmp_path, save):
    save(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(OSError, match=r"cannot write .*File too large"), full_disk():
        save(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_saving_removes_the_shards_of_an_earlier_model_and_nothing_else(tmp_path):
    for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "model-old.safetensors"):
        (tmp_path / name).touch()
    save_compressed_tensors(tmp_path)
    assert {file.name for file in tmp_path.glob("model*")} == {"model.safetensors", "model-old.safetensors"}
