"""The oldest compiler that is accepted for each target builds an instance of each family. .ci/oldest installs them."""

from pathlib import Path

import pytest

from codegen import cuda_compiler
from codegen.build import build, find_compilers, select_built
from codegen.catalog import shipped
from codegen.cuda_compiler import MINIMUM_NVCC, MINIMUM_NVRTC, NEWER_NVCC
from codegen.toolchain import MINIMUM_CLANG, NEWER_CLANG
from native import ROOT, start_from_host_code

# A folder's name, and the targets whose code has branches of its own.
OLDEST = {
    "nvcc-{}.{}".format(*MINIMUM_NVCC): ["sm_80", "sm_89", "sm_90a"],
    "nvcc-{}.{}".format(*NEWER_NVCC["sm_120"]): ["sm_120"],
    "NVRTC-{}.{}".format(*MINIMUM_NVRTC): ["sm_80", "sm_90a"],
    f"clang-{MINIMUM_CLANG}": ["gfx90a", "gfx942"],
    f"clang-{NEWER_CLANG['gfx950']}": ["gfx950"],
}


@pytest.mark.slow
@pytest.mark.parametrize("compiler", OLDEST)
def test_an_instance_of_each_family_compiles(compiler, request, tmp_path, monkeypatch):
    if not (compilers := request.config.getoption("compilers")):
        pytest.skip("needs --compilers, as .ci/oldest gives")
    folder, archs, (program, release) = Path(compilers, compiler), OLDEST[compiler], compiler.split("-")
    monkeypatch.setenv("ROCM_PATH" if program == "clang" else "CUDA_HOME", str(folder))
    if program == "NVRTC":
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(cuda_compiler, "_nvcc_paths", list)
    names = {(each.family, each.platform): each.name for each in shipped() if set(each.archs) & set(archs)}.values()

    # An unfit compiler would give way to another, which proves nothing.
    (found,) = find_compilers(select_built(ROOT / "generated", archs, names)).values()
    assert program in found.version and f" {release}." in found.version
    build_dir = start_from_host_code(tmp_path) / "build"
    (library,) = build(ROOT / "generated", archs=archs, names=names, build_dir=build_dir, dest=tmp_path, strict=False)
    assert all(name.encode() in library.read_bytes() for name in names)
