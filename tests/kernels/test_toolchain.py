"""The choice of a compiler, among scripts that only say what they are."""

import os
import subprocess
import sys

import pytest

from codegen import cuda_compiler
from codegen.build import build
from codegen.cuda_compiler import NVCC_WHEELS, NVRTC_WHEELS, driver_release, find_cuda_compiler, missing_wheels
from codegen.toolchain import BuildError, find_clang, find_cxx
from native import ROOT, write_script


class Machine:
    """One with no compiler, no NVIDIA package and no driver, until a test adds them."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch = folder, monkeypatch
        monkeypatch.setenv("CUDA_HOME", str(folder / "home"))
        monkeypatch.setenv("PATH", str(folder / "path/bin"))
        monkeypatch.setattr(cuda_compiler, "DEFAULT_CUDA_HOME", str(folder / "usual"))
        monkeypatch.setattr(sys, "path", [str(folder / "site")])
        self.driver(None)

    def driver(self, release):
        self.patch.setattr(cuda_compiler, "driver_release", lambda: release)

    def nvcc(self, place, version, compiles="true"):
        write_script(self.folder / place / "bin/nvcc", f'[ "$1" = --version ] && echo V{version} && exit\n{compiles}')

    def install(self, wheels, version="12.8.93", compiles="true"):
        if NVCC_WHEELS[0] in wheels:
            self.nvcc("site/nvidia/cu13", "13.0.88", compiles)
        for name in (wheel.partition("==")[0] for wheel in wheels if wheel in NVRTC_WHEELS):
            path = self.folder / f"site/{name.replace('-', '_')}-{version}.dist-info/METADATA"
            path.parent.mkdir(parents=True)
            path.write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("local", "driver", "archs", "wheels", "chosen"),
    [
        ("12.4.131", (13, 0), ["sm_90a"], (), "nvcc 12.4.131"),
        ("12.9.86", (12, 2), ["sm_90a"], (), "nvcc 12.9.86"),
        ("13.1.80", None, ["sm_90a"], (), "nvcc 13.1.80"),
        ("12.6.85", (13, 0), ["sm_89"], (), "nvcc 12.6.85"),
        ("12.6.85", (13, 0), ["sm_89", "sm_120"], NVCC_WHEELS + NVRTC_WHEELS, "nvcc 13.0.88"),
        ("12.3.107", (13, 0), ["sm_90a"], NVCC_WHEELS + NVRTC_WHEELS, "nvcc 13.0.88"),
        ("12.3.107", (12, 3), ["sm_90a"], NVRTC_WHEELS, "NVRTC 12.8.93"),
        ("13.1.80", (12, 8), ["sm_90a"], NVRTC_WHEELS, "NVRTC 12.8.93"),
        (None, (12, 8), ["sm_90a"], NVRTC_WHEELS, "NVRTC 12.8.93"),
        (None, (13, 2), ["sm_90a"], NVCC_WHEELS + NVRTC_WHEELS, "nvcc 13.0.88"),
        (None, None, ["sm_90a"], NVRTC_WHEELS, "NVRTC 12.8.93"),
        (None, None, ["sm_80@sm_90"], NVCC_WHEELS, "nvcc 13.0.88"),
    ],
)
def test_an_unfit_nvcc_gives_way_to_wheels_whose_code_the_driver_loads(machine, local, driver, archs, wheels, chosen):
    machine.driver(driver)
    if local:
        machine.nvcc("home", local)
    assert missing_wheels(archs) == wheels
    machine.install(wheels)
    assert find_cuda_compiler(archs).version == chosen


def test_a_system_that_is_too_new_for_every_nvcc_gets_nvrtc(machine):
    machine.driver((13, 2))
    machine.install(missing_wheels(["sm_90a"]), compiles="echo unsupported GNU version >&2; exit 1")
    assert find_cuda_compiler(["sm_90a"]).version == "NVRTC 12.8.93"


def test_a_later_nvcc_serves_if_the_first_is_unfit(machine):
    machine.nvcc("home", "12.4.131", compiles="exit 1")
    machine.nvcc("path", "12.6.85")
    machine.nvcc("usual", "13.0.88")
    assert find_cuda_compiler(["sm_90a"]).version == "nvcc 12.6.85"


def test_without_a_fit_compiler_nothing_is_built_and_each_objection_is_given(machine, tmp_path):
    machine.driver((12, 8))
    machine.nvcc("home", "12.6.85")
    machine.nvcc("path", "13.0.88")
    machine.nvcc("usual", "12.8.93", compiles="echo unsupported GNU version >&2; exit 1")
    machine.install(NVRTC_WHEELS, "12.6.77")
    with pytest.raises(BuildError) as refusal:
        build(ROOT / "generated", archs=["sm_89", "sm_120"], build_dir=tmp_path / "build", dest=tmp_path)
    old, new, broken, cure = str(refusal.value).splitlines()
    assert "12.8 or newer is needed for sm_120" in old and "12.6.85" in old
    assert "13.0.88" in new and "CUDA 12.8" in new
    assert "unsupported GNU version" in broken
    assert "pip install" in cure and NVRTC_WHEELS[0] in cure
    assert not (tmp_path / "build").exists()


def test_a_driver_that_no_compiler_suits_is_refused(machine):
    machine.driver((11, 8))
    with pytest.raises(BuildError, match=r"supports CUDA 11\.8, but gemmsmith needs CUDA 12"):
        missing_wheels(["sm_80"])


@pytest.mark.parametrize(("text", "release"), [("12", (12,)), ("12.8", (12, 8))])
def test_the_environment_can_name_the_driver(monkeypatch, text, release):
    monkeypatch.setenv("GEMMSMITH_CUDA", text)
    assert driver_release() == release
    monkeypatch.setenv("GEMMSMITH_CUDA", f"cu{text}")
    with pytest.raises(BuildError, match=f"GEMMSMITH_CUDA must be .* not 'cu{text}'"):
        driver_release()


@pytest.mark.parametrize(("body", "release"), [("*v = 12060; return 0;", "(12, 6)"), ("return 34;", "None")])
def test_the_local_driver_is_asked(tmp_path, body, release):
    (tmp_path / "driver.cpp").write_text(f'extern "C" int cuDriverGetVersion(int* v) {{ {body} }}')
    subprocess.run([*find_cxx().command, "-shared", "driver.cpp", "-o", "libcuda.so.1"], cwd=tmp_path, check=True)
    code = "from codegen.cuda_compiler import driver_release; print(driver_release(), end='')"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "GEMMSMITH_CUDA": ""}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment, text=True) == release


def test_rocm_path_comes_first_and_clang_is_refused_only_for_the_targets_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    write_script(tmp_path / "llvm/bin/clang++", "echo AMD clang version 19.0.0git")
    assert find_clang(["gfx942"]).command == (str(tmp_path / "llvm/bin/clang++"),)
    with pytest.raises(BuildError, match=r"for gfx950 .*ROCm 7\.0.* 20 or"):
        build(ROOT / "generated", archs=["gfx942", "gfx950"], build_dir=tmp_path / "build", dest=tmp_path)
    write_script(tmp_path / "llvm/bin/clang++", "echo AMD clang version 17.0.0")
    with pytest.raises(BuildError, match=r"too old .*17\.0\.0.* ROCM_PATH"):
        find_clang()
