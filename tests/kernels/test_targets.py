"""Instances compile for every target, without spills and within its shared memory, to the intended instructions.

This takes one of each family, type and layout. `python -m codegen build --archs all` compiles them all.
"""

import re
import subprocess
from pathlib import Path

import pytest

from codegen.build import build
from codegen.catalog import shipped
from codegen.cuda_compiler import locate_nvcc
from codegen.platforms import PLATFORMS, vendor_of
from codegen.spec import PACKED_BITS
from codegen.toolchain import locate_clang
from native import ROOT, start_from_host_code

LIMITS = PLATFORMS["sm80"].archs | PLATFORMS["cdna"].archs


def format_of(instance):
    """Packed weights stand for both types of x, and in the direct kernels for each other."""
    if instance.weights in PACKED_BITS:
        return instance.weights if instance.family == "tiled" else "packed"
    return "blocks" if instance.blockwise else instance.dtype


def sample(arch):
    """Of each sort the largest, which is the likeliest to spill."""
    sorts = {}
    for each in sorted(shipped(), key=lambda each: (sum(getattr(each, "tile", ())), getattr(each, "gated", False))):
        if arch in each.archs:
            kind = format_of(each) if each.family in ("tiled", "direct") else getattr(each, "out_dtype", None) == "i8"
            sorts[each.family, kind, *((each.layout, each.fast) if each.family == "tiled" else ())] = each
    return list(sorts.values())


def intended_mfma(instance, arch):
    if instance.dtype == "i8":
        return {"gfx90a": "i32_16x16x16i8", "gfx942": "i32_16x16x32_i8", "gfx950": "i32_16x16x64_i8"}[arch]
    widened = instance.w_dtype in ("e4m3", "i8") and (arch == "gfx90a" or instance.dtype in ("bf16", "f16"))
    if instance.dtype in ("e4m3", "e5m2") and not widened:
        return "f32_16x16x32_fp8_fp8" if instance.dtype == "e4m3" else "f32_16x16x32_fp8_bf8"
    kind = "f16" if instance.dtype in ("f16", "e4m3") else "bf16"
    if arch == "gfx90a":
        return "f32_16x16x16f16" if kind == "f16" else "f32_16x16x16bf16_1k"
    return f"f32_16x16x{32 if arch == 'gfx950' and not widened else 16}_{kind}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return start_from_host_code(tmp_path_factory.mktemp("targets"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", LIMITS)
def test_a_sample_compiles(folder, arch):
    amd = vendor_of(arch) == "hip"
    compiler = locate_clang() if amd else locate_nvcc()
    if compiler is None:
        pytest.skip(f"needs {'clang' if amd else 'nvcc'}")
    instances = sample(arch)
    (library,) = build(
        ROOT / "generated", archs=[arch], names=[i.name for i in instances], build_dir=folder / "build", dest=folder
    )
    assert library.name == f"libgemmsmith_{vendor_of(arch)}.so"
    for instance in instances:
        (log,) = folder.glob(f"build/cubins/{arch}/{instance.name}.*.log")
        report = log.read_text()
        assert "ScratchSize [bytes/lane]: 0 " in report if amd else " 0 bytes spill stores" in report
        static = re.search(r"LDS Size \[bytes/block\]: (\d+)" if amd else r"(\d+) bytes smem|$", report)[1]
        assert int(static or 0) + instance.shared_bytes <= LIMITS[arch]
        if amd and instance.family in ("tiled", "direct", "decode"):
            objdump = Path(compiler).resolve().with_name("llvm-objdump")
            code = subprocess.check_output([objdump, "-d", log.with_suffix("")], text=True)
            assert set(re.findall(r"v_mfma_(\w+)", code)) == {intended_mfma(instance, arch)}, instance.name
            assert "global_load_dwordx4" in code and (instance.family != "tiled" or "ds_read_b128" in code)
