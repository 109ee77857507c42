"""A sweep's rows say which card and which machine code they timed."""

import subprocess

import pytest

from benchmarks.selector import machine_code, records
from codegen.cuda_compiler import locate_nvcc
from gemmsmith._core.query import Query

LAYER = Query("dense", 1, 64, 4096, 4096, "e4m3", "e4m3")
SAME, CHANGED = (f"sm90_dense_e4m3_nt_t64x{cols}x128_cooperative" for cols in (64, 128))


def test_the_fit_reports_stale_times_after_a_merge(tmp_path, monkeypatch):
    hashes, new, stored = {SAME: "aaaa", CHANGED: "bbbb"}, tmp_path / "new.jsonl", tmp_path / "stored.jsonl.gz"
    monkeypatch.setattr(records, "code_hash", hashes.get)
    times = {f"{SAME}/1": 10.0, f"{CHANGED}/1": 12.0}
    new.write_text(records.measured(LAYER, times, "A card").line() + records.Row(LAYER, {f"{SAME}/1": 9.0}).line())
    records.merge(stored, records.rows([new]))
    assert "stale" not in records.provenance([stored])

    hashes[CHANGED] = "cccc"
    assert records.provenance([stored]).splitlines() == [
        "1 races on A card",
        "1 races on an unrecorded card",
        "1 times are stale, as their kernels have changed",
        "1 times are of the present machine code",
        "1 times do not say which machine code they timed",
        f"  1 stale times of {CHANGED}",
    ]
    hashes.clear()
    assert "2 times cannot be checked" in records.provenance([stored])


@pytest.mark.slow
@pytest.mark.skipif(locate_nvcc() is None, reason="needs nvcc")
def test_the_hash_follows_the_code_and_not_its_wording(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_code, "CUBINS", tmp_path)
    bodies = {"first": "*to *= 3;", "reworded": "/* tripled */ auto& value = *to; value *= 3;", "other": "*to *= 5;"}
    for name, body in bodies.items():
        (source := tmp_path / f"{name}.cu").write_text(f'extern "C" __global__ void kernel(float* to) {{ {body} }}')
        subprocess.run([locate_nvcc(), "-cubin", source, "-o", tmp_path / f"{name}.cubin.0.cubin"], check=True)
    first, reworded, other, absent = map(machine_code.code_hash.__wrapped__, [*bodies, "absent"])
    assert first == reworded != other and absent is None
