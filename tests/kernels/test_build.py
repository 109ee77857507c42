"""The build step, on tiny kernels."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import zlib

import pytest

from codegen import build_archs
from codegen.build import BuildError, build
from codegen.build_archs import choose_archs
from codegen.cuda_compiler import find_cuda_compiler, locate_nvcc
from codegen.toolchain import locate_clang
from native import ROOT, kernel, tiny_build, write_generated, write_script

SPILLS = """
extern "C" __global__ void __maxnreg__(24) spills(volatile float* p) {
  float v[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) v[i] = p[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) p[i] = v[63 - i];
}
"""
IGNORES_SETMAXNREG = kernel("ignores", 'asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); *p = 1;')
SERIALIZES = """
extern "C" __global__ void serializes(float* p, long a, long b, int n) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < n; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
    p[i] = d[0];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
}
"""


class Project:
    """A copy of the tiny build, in a folder whose name a shell would split and expand."""

    def __init__(self, source, folder):
        shutil.copytree(source, folder, symlinks=True)
        self.generated, self.build_dir, self.dest = folder / "generated", folder / "build", folder / "out"
        self.library = self.dest / "libgemmsmith_cuda.so"

    def build(self, **options):
        """Builds, and returns the kernels that were compiled."""
        before = self._cubins()
        assert build(self.generated, build_dir=self.build_dir, dest=self.dest, **options) == [self.library]
        return sorted(path.name.split(".")[0] for path, _ in self._cubins() - before)

    def start(self, *names):
        code = "import sys, codegen.build as b; g, d, o, *n = sys.argv[1:]; b.build(g, build_dir=d, dest=o, names=n)"
        command = [sys.executable, "-c", code, self.generated, self.build_dir, self.dest, *names]
        return subprocess.Popen(command, cwd=ROOT, start_new_session=True, stderr=subprocess.PIPE, text=True)

    def manifest(self):
        code = "import sys, _binding; print(_binding.Library(sys.argv[1]).manifest())"
        return json.loads(subprocess.check_output([sys.executable, "-c", code, self.library], cwd=self.dest))

    def names(self):
        return [instance["name"] for instance in self.manifest()["instances"]]

    def holds(self, name):
        """Whether the library has the kernel's latest code, compressed."""
        (cubin,) = self.build_dir.glob(f"cubins/sm_90a/{name}.*.cubin")
        return zlib.compress(cubin.read_bytes()) in self.library.read_bytes()

    def _cubins(self):
        return {(path, path.stat().st_mtime_ns) for path in self.build_dir.glob("cubins/*/*.cubin")}


@pytest.fixture
def project(tmp_path_factory, tmp_path, monkeypatch):
    if locate_nvcc() is None:
        pytest.skip("needs nvcc")
    monkeypatch.setenv("GEMMSMITH_ARCHS", "sm_90a")
    return Project(tiny_build(tmp_path_factory.getbasetemp()), tmp_path / "a b, $HOME $(touch expanded) 'c\"")


@pytest.fixture
def wrap_nvcc(tmp_path, monkeypatch):
    """Puts an nvcc at a new path, which runs some shell code and then the real one."""
    real = shlex.quote(locate_nvcc() or "false")

    def wrap(code=""):
        write_script(tmp_path / "cuda $x/bin/nvcc", f'{code}\nexec {real} "$@"')
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda $x"))

    return wrap


@pytest.fixture
def stalled_build(project, wrap_nvcc):
    """A build of a changed alpha, whose compiler has written half its output and waits for a file named `resume`."""
    (project.generated / "alpha.cu").write_text(kernel("alpha", "*p = 2;"))
    wrap_nvcc(
        'if [ "$1" = -cubin ] && [ ! -e stalled ]; then\n'
        '  for output; do :; done; echo half > "$output"; touch stalled; until [ -e resume ]; do sleep 0.05; done\n'
        "fi"
    )
    with project.start("alpha") as process:
        try:
            deadline = time.monotonic() + 120
            while not (project.build_dir / "stalled").exists():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            yield process
        finally:
            (project.build_dir / "resume").touch()


def test_library_holds_what_was_selected(project):
    write_generated(project.generated, {name: kernel(name) for name in ("alpha", "beta")}, ["sm_80", "sm_90a"])
    project.build(names=["beta"])
    assert project.manifest() == {
        "version": 1,
        "structs": {},
        "instances": [{"name": "beta", "file": "beta.cu", "archs": ["sm_90a"]}],
        "archs": ["sm_90a"],
        "slow": [],
        "compiler": find_cuda_compiler().version,
    }
    assert project.holds("beta") and not project.holds("alpha")


def test_binaries_need_neither_torch_nor_cuda(project):
    for binary in (project.library, next(project.dest.glob("_binding*"))):
        needed = re.findall(r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "-d", binary], text=True))
        assert "libc.so.6" in needed
        assert not [name for name in needed if re.search("torch|c10|cuda|python", name)]


def test_a_binding_for_one_python_does_not_hide_the_new_one(project):
    older = project.dest / f"_binding{sysconfig.get_config_var('EXT_SUFFIX')}"
    older.write_text("stale")
    project.build()
    assert project.names() == ["alpha", "beta"]


def test_new_paths_and_timestamps_rebuild_nothing(project, wrap_nvcc):
    wrap_nvcc('[ "$1" = --version ] || [ "$1" = -ptx ] || exit 1')
    (project.generated / "alpha.cu").touch()
    assert project.build() == []


def test_nested_header_rebuilds_only_its_users(project):
    (project.generated / "alpha.cu").write_text(kernel("alpha", "*p = VALUE;", include="outer.h"))
    (project.generated / "include/outer.h").write_text('#include "inner.h"\n')
    inner = project.generated / "include/inner.h"
    libraries = set()
    for value in (2, 3):
        inner.write_text(f"#define VALUE {value}\n")
        os.utime(inner, (0, 0))
        assert project.build() == ["alpha"]
        libraries.add(project.library.read_bytes())
    assert len(libraries) == 2
    assert not (project.build_dir / "expanded").exists()


def test_another_compiler_version_rebuilds(project, wrap_nvcc, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CUDA", "99")
    wrap_nvcc('[ "$1" = --version ] && echo "release 99.1, V99.1.7" && exit')
    assert project.build() == ["alpha", "beta"]
    assert project.manifest()["compiler"] == "nvcc 99.1.7"


def test_every_broken_kernel_is_reported(project):
    write_generated(project.generated, {"one": kernel("one", "?"), "alpha": kernel("alpha"), "two": kernel("two", "?")})
    before = project.library.read_bytes()
    with pytest.raises(BuildError) as failure:
        project.build(jobs=2)
    assert re.findall(r"(\w+)\.cubin", str(failure.value)) == ["one", "two"]
    assert project.library.read_bytes() == before


def test_a_slow_kernel_is_a_warning_unless_the_build_is_strict(project, caplog):
    slow = {"spills": SPILLS, "ignores": IGNORES_SETMAXNREG, "serializes": SERIALIZES}
    write_generated(project.generated, {**slow, "alpha": kernel("alpha")})
    before = project.library.read_bytes()
    listing = r"spills: \d+ bytes spill\n.*ignores: 'setmaxnreg' ignored\n.*serializes: instructions are serialized$"
    with pytest.raises(BuildError, match=listing):
        project.build()
    assert project.library.read_bytes() == before
    assert project.build(strict=False) == []
    assert re.search(listing, caplog.text)
    assert [name for name, _, _ in project.manifest()["slow"]] == list(slow)
    with pytest.raises(BuildError, match=listing):
        project.build()


def test_second_build_waits_for_the_first(project, stalled_build):
    with project.start("beta") as second:
        assert "waiting for another build" in second.stderr.readline()
        (project.build_dir / "resume").touch()
    assert (stalled_build.wait(), second.returncode) == (0, 0)
    assert project.names() == ["beta"]


def test_killed_build_leaves_nothing_partial(project, stalled_build):
    os.killpg(stalled_build.pid, signal.SIGTERM)
    stalled_build.wait()
    assert project.names() == ["alpha", "beta"]
    assert project.build(names=["alpha"]) == ["alpha"]
    assert project.holds("alpha")
    assert not list(project.build_dir.glob("cubins/*/*.tmp"))


def test_source_edited_during_the_build_fails_it(project, stalled_build):
    (project.generated / "alpha.cu").write_text(kernel("alpha", "*p = 3;"))
    (project.build_dir / "resume").touch()
    assert "alpha.cubin" in stalled_build.stderr.read()
    assert project.names() == ["alpha", "beta"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"archs": ["sm_75"]}, "no instances for 'sm_75'; the manifest has: sm_90a"),
        ({"archs": ["8.7+PTX"]}, "no instances for '8.7"),
        ({"names": ["alpha", "gamma"]}, "no instance for sm_90a named gamma"),
        ({"names": []}, "nothing to build"),
        ({"jobs": 0}, "jobs must be at least 1"),
    ],
)
def test_bad_options_are_refused(project, options, message):
    with pytest.raises(BuildError, match=message):
        project.build(**options)


@pytest.mark.parametrize(
    ("argument", "variable", "gpus", "expected", "warns"),
    [
        (["sm_90"], "8.0", "echo 8.0", ["sm_90a"], False),
        (None, "9.0, sm_80 sm_90a", "echo 8.0", ["sm_80", "sm_90a"], False),
        (None, "", "echo 8.0; echo 8.0", ["sm_80"], False),
        (None, "", "echo 8.6; echo 10.3", ["sm_100", "sm_80"], False),
        (None, "", "echo 8.7; echo 10.1", ["sm_90a"], True),
        (None, "8.0;9.0+PTX", "", ["sm_80", "sm_90a"], False),
        (None, "9.0a+PTX 10.0a 10.3f sm_100a compute_80", "", ["sm_100", "sm_80", "sm_90a"], False),
        (None, "Ampere;Hopper", "", ["sm_80", "sm_90a"], False),
        (["all"], "", "echo 8.0", ["gfx942", "sm_100", "sm_80", "sm_90a"], False),
        (None, "gfx942:xnack- sm_80@sm_90", "echo 8.0", ["gfx942", "sm_80@sm_90"], False),
        (None, "", "echo 7.5", ["sm_90a"], True),
        (None, "", "echo driver 8.0 is not loaded; exit 9", ["sm_90a"], False),
    ],
)
def test_choice_of_archs(argument, variable, gpus, expected, warns, tmp_path, monkeypatch, caplog):
    write_script(tmp_path / "nvidia-smi", gpus)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("GEMMSMITH_ARCHS", variable)
    monkeypatch.setattr(build_archs, "AMD_NODES", tmp_path)
    assert choose_archs(argument, {"sm_80", "sm_90a", "sm_100", "gfx942"}) == expected
    assert ("no instances for the local GPU" in caplog.text) == warns


def test_local_amd_gpus_are_found(tmp_path, monkeypatch):
    for node, version in enumerate((0, 90010, 90402, 110000)):
        write_script(tmp_path / f"{node}/properties", f"simd_count 4\ngfx_target_version {version}")
    monkeypatch.setattr(build_archs, "AMD_NODES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("GEMMSMITH_ARCHS", "")
    assert choose_archs(None, {"gfx90a", "gfx942", "gfx950", "sm_90a"}) == ["gfx90a", "gfx942"]


USES_SCRATCH = """
extern "C" __attribute__((global)) void gamma(volatile float* p, int i) {
  volatile float v[500];
  v[i] = *p;
  *p = v[0];
}
"""


def test_one_build_serves_both_vendors_and_refuses_scratch_memory(project):
    if locate_clang() is None:
        pytest.skip("needs clang")
    manifest = json.loads((project.generated / "manifest.json").read_text())
    manifest["instances"].append({"name": "gamma", "file": "gamma.hip", "archs": ["gfx90a", "gfx942"]})
    (project.generated / "manifest.json").write_text(json.dumps(manifest))
    options = {"archs": ["sm_90a", "gfx942"], "build_dir": project.build_dir, "dest": project.dest}
    (project.generated / "gamma.hip").write_text(USES_SCRATCH)
    with pytest.raises(BuildError, match=r"rejected as slow:\n  gfx942/gamma: ScratchSize"):
        build(project.generated, **options)
    (project.generated / "gamma.hip").write_text('extern "C" __attribute__((global)) void gamma() {}')
    _, project.library = build(project.generated, **options)
    assert project.manifest()["instances"] == [{"name": "gamma", "file": "gamma.hip", "archs": ["gfx942"]}]
    (code,) = (path.read_bytes() for path in project.build_dir.glob("cubins/gfx942/gamma.*.hsaco"))
    assert b"amdgcn-amd-amdhsa--gfx942" in code and zlib.compress(code) in project.library.read_bytes()
    project.library = project.dest / "libgemmsmith_cuda.so"
    assert project.names() == ["alpha", "beta"]
