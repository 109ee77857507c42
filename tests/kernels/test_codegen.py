"""The generator and its command line, and what it takes to add a format, an activation or a variant."""

import json
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from codegen import structs
from codegen.__main__ import AXES, _parser, main
from codegen.build import SLOW
from codegen.catalog import shipped
from codegen.cuda_compiler import locate_nvcc
from codegen.families import FAMILIES, Direct, Tiled, Wgmma
from codegen.families.wgmma_resources import SHARED_LIMIT
from codegen.generate import drift, generate, render
from codegen.spec import PACKED_BITS, IllegalInstanceError, member
from codegen.toolchain import locate_clang

ROOT = Path(__file__).parents[2]
GENERATED = ROOT / "generated"


def names_in(folder):
    return [instance["name"] for instance in json.loads((folder / "manifest.json").read_text())["instances"]]


def compile_instance(source, templates=ROOT / "templates"):
    """Compiles a generated file for one GPU of its platform. Returns whether that worked, and the compiler's report."""
    if source.suffix == ".hip":
        compiler, vendor = locate_clang(), "hip"
        flags = ["-xhip", "--cuda-device-only", "--offload-arch=gfx942", "-nogpuinc", "-nogpulib"]
        flags += ["--no-gpu-bundle-output", "-Wno-c++11-narrowing", "-Rpass-analysis=kernel-resource-usage"]
    else:
        compiler, vendor = locate_nvcc(), "cuda"
        flags = ["-cubin", "-Xptxas=-v", "-arch=sm_90a" if source.name.startswith("sm90") else "-arch=sm_80"]
    if compiler is None:
        pytest.skip(f"needs a compiler for {vendor}")
    includes = [f"-I{folder}" for folder in (templates, templates / vendor, source.parents[1] / "include")]
    command = [compiler, "-std=c++20", "-O3", *flags, *includes, source, "-o", source.with_suffix(".image")]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode == 0 and not SLOW.search(result.stdout), result.stdout


def test_committed_output_has_not_drifted():
    assert drift(GENERATED, render(shipped())) == ([], [])


def test_a_new_axis_takes_no_abbreviation_from_a_released_one():
    released = (
        "platform pieces scatter slots packs aligned groups dtype tile unroll fp8-weights weights blockwise stage "
        "experts source out-dtype step layout warps warps-k row-bytes stages gather activation gated fast cluster "
        "schedule swap promote max-stages"
    )
    flags = [*released.split(), "family", "match", "help"]
    for flag in released.split():
        axis = flag.replace("-", "_")
        value = {bool: "yes", tuple: "1x1"}.get(type(AXES[axis]), "1")
        for short in (flag[:length] for length in range(1, len(flag))):
            if sum(each.startswith(short) for each in flags) == 1:
                assert getattr(_parser().parse_args(["list", f"--{short}", value]), axis), short


def test_output_does_not_depend_on_the_order_of_the_catalog():
    instances = shipped()
    assert render(instances) == render(random.sample(instances, len(instances)))


def test_only_changed_files_are_written_and_only_ours_removed(tmp_path):
    kept, dropped, added = Wgmma(), Wgmma(tile=(64, 64)), Direct()
    generate(tmp_path, [kept, dropped])
    (tmp_path / "wgmma/mine.cu").write_text("// by hand")
    before = (tmp_path / kept.record()["file"]).stat().st_mtime_ns
    changed, stale = generate(tmp_path, [kept, added])
    assert sorted(changed) == [added.record()["file"], "include/DirectParams_layout.h", "manifest.json"]
    assert stale == [dropped.record()["file"]]
    assert (tmp_path / kept.record()["file"]).stat().st_mtime_ns == before
    assert sorted(path.name for path in (tmp_path / "wgmma").iterdir()) == ["mine.cu", f"{kept.name}.cu"]


@pytest.mark.parametrize("fault", ["edited", "missing", "stale"])
def test_check_fails_on_drift_and_writes_nothing(tmp_path, fault):
    command = ["generate", "--out", str(tmp_path), "--family", "direct"]
    main(command)
    main([*command, "--check"])
    victim = next((tmp_path / "direct").iterdir())
    if fault == "edited":
        victim.write_text(victim.read_text() + "\n")
    elif fault == "missing":
        victim.unlink()
    else:
        victim = victim.with_name("old.cu")
        victim.write_text(next((tmp_path / "direct").iterdir()).read_text())
    for _ in range(2):
        with pytest.raises(SystemExit, match=victim.name):
            main([*command, "--check"])


def test_filters_make_variants_beyond_the_catalog(tmp_path):
    main(["generate", "--out", str(tmp_path), "--tile", "128x72", "64x200", "--dtype", "f16", "--cluster", "2x2"])
    assert names_in(tmp_path) == [
        "sm90_dense_f16_nt_t128x72x64_c2x2_cooperative",
        "sm90_dense_f16_nt_t64x200x64_c2x2_cooperative",
    ]


def test_filters_keep_shipped_instances(tmp_path):
    main(["generate", "--out", str(tmp_path), "--groups", "k_grouped", "--match", "sm90*_bf16_*"])
    wanted = [each.name for each in shipped() if each.name.startswith("sm90_k_grouped_bf16_")]
    assert wanted and names_in(tmp_path) == sorted(wanted)


def test_filters_cannot_thin_out_the_committed_folder():
    with pytest.raises(SystemExit, match="--out"):
        main(["generate", "--family", "direct"])


@pytest.mark.parametrize(
    ("filters", "reason"),
    [
        ("--tile 128x100", "multiple of 8"),
        ("--tile 96x128", "one of 64, 128, 256"),
        ("--tile 256x256", "256 registers"),
        ("--groups dense --tile 128x224 --promote yes", "registers"),
        ("--tile 128x256 --schedule split_k", "stages"),
        ("--dtype e4m3 --layout nn", "K contiguous"),
        ("--dtype bf16 --layout nn --tile 128x96", "multiple of 64"),
        ("--schedule split_k --cluster 2x1", "multicast"),
        ("--groups dense --activation gelu --gather yes", "stacked"),
        ("--activation gelu --schedule split_k --tile 64x64", "TMA store"),
        ("--activation gelu --gated yes --tile 256x64", "swapped"),
        ("--activation swish", "activation must be one of"),
        ("--platform sm80 --groups dense --gather yes", "stacked"),
        ("--platform sm70", "platform must be one of sm90, sm80, cdna"),
        ("--dtype int4", "dtype must be one of"),
        ("--family direct --schedule pingpong", "no axis schedule"),
        ("--family direct --tile 16x32 --unroll 4", "registers"),
        ("--platform sm80 --tile 128x104", "multiple of 16"),
        ("--platform sm80 --tile 256x256", "registers"),
        ("--platform sm80 --dtype e4m3 --layout nn", "K contiguous"),
        ("--platform sm80 --tile 128x256 --warps 2x4 --stages 8", "shared memory"),
        ("--platform cdna --row-bytes 64", "even number of steps"),
        ("--platform cdna --tile 256x96 --dtype f16 --layout nn", "32, 64, 128 or 256"),
        ("--family wgmma --platform cdna", "platform must be one of sm90"),
        ("--match nothing", "nothing"),
    ],
)
def test_an_illegal_variant_is_refused_with_the_reason(tmp_path, filters, reason):
    with pytest.raises(SystemExit, match=reason):
        main(["generate", "--out", str(tmp_path / "out"), *filters.split()])
    assert not (tmp_path / "out").exists()


def test_random_variants_are_refused_or_fit_and_have_their_own_name():
    named = {}
    for _ in range(3000):
        try:
            instance = Wgmma(
                tile=(random.randrange(0, 272, 16), random.choice([64, 128, 256, random.randrange(-8, 272, 4)])),
                cluster=random.choice([(1, 1), (2, 1), (1, 2)]),
                schedule=random.choice(["cooperative", "pingpong", "split_k"]),
                swap=random.random() < 0.5,
                promote=random.random() < 0.3,
                max_stages=random.choice([0, 4, 16]),
            )
        except IllegalInstanceError:
            continue
        assert instance.shared_bytes <= SHARED_LIMIT and instance.stages >= 3
        assert named.setdefault(instance.name, instance) == instance
    assert len(named) > 200


def test_an_instance_listed_twice_is_refused():
    with pytest.raises(ValueError, match=Direct().name):
        render([Direct(), replace(Direct())])


def test_list_shows_resources(capsys):
    main(["list", "--tile", "128x256", "--groups", "dense", "--dtype", "e4m3", "--cluster", "2x1"])
    name, threads, shared, stages = capsys.readouterr().out.splitlines()[1].split()
    assert (name, threads, stages) == ("sm90_dense_e4m3_nt_t128x256x128_c2x1_cooperative", "384", "4")
    assert 4 * (128 + 256) * 128 < int(shared) <= SHARED_LIMIT


def test_structs_are_laid_out_as_c_does():
    layouts, enums = structs.parse("""
        enum class Kind : int32_t { A, B };
        struct Inner { bool flag; const void* data; Kind kind; };  // int64_t ignored;
        struct alignas(64) Blob { uint8_t bytes[3]; };
        struct Outer { float x; Inner inner; bool y; Blob blob; };
    """)
    assert enums == {"Kind": ["A", "B"]}
    assert layouts["Outer"].size == 128
    assert layouts["Outer"].fields == {
        "x": (0, "f"),
        "inner.flag": (8, "?"),
        "inner.data": (16, "P"),
        "inner.kind": (24, "i"),
        "y": (32, "?"),
        "blob.bytes": (64, "B"),
    }
    with pytest.raises(ValueError, match="int32_t a, b"):
        structs.parse("struct Two { int32_t a, b; };")


@pytest.mark.parametrize(
    ("filters", "ending", "gathers"),
    [
        ("--swap yes --activation gelu", "swapped_gelu", True),
        ("--swap yes --activation gelu --gather no", "swapped_gelu_nogather", False),
        ("--swap yes --gather yes", "swapped_gather", True),
        ("--swap yes", "swapped", False),
        ("--swap yes --activation gelu --gat yes --schedule pingpong", "swapped_gated_gelu", True),
        ("--platform sm80 --activation any", "s2_activated", True),
        ("--platform sm80 --activation any --gather no", "s2_activated_nogather", False),
        ("--platform sm80 --gather yes", "s2_gather", True),
    ],
)
def test_a_stacked_activation_gathers_unless_told_otherwise(tmp_path, filters, ending, gathers):
    main(["generate", "--out", str(tmp_path), "--groups", "stacked", "--tile", "96x128", *filters.split()])
    (entry,) = json.loads((tmp_path / "manifest.json").read_text())["instances"]
    assert entry["name"].endswith(ending) and entry["gather"] is gathers


UNSHIPPED = [
    Wgmma(dtype="bf16", activation="gelu"),
    Wgmma(dtype="bf16", tile=(64, 256), swap=True, activation="silu", gated=True),
    Wgmma(groups="stacked", dtype="bf16", swap=True, activation="gelu"),
    Wgmma(groups="stacked", dtype="bf16", swap=True, gather=True),
    *(
        Tiled(platform=platform, dtype="bf16", tile=(64, 128), **axes)
        for platform in ("sm80", "cdna")
        for axes in (
            {"activation": "any"},
            {"groups": "stacked", "activation": "any", "gated": True},
            {"groups": "stacked", "gather": True},
        )
    ),
]


@pytest.mark.parametrize("instance", UNSHIPPED, ids=lambda instance: instance.name)
def test_gathering_and_activating_compile_without_each_other(tmp_path, instance):
    assert instance.name not in names_in(GENERATED)
    generate(tmp_path, [instance])
    compiled, report = compile_instance(tmp_path / instance.record()["file"])
    assert compiled, report


@pytest.mark.parametrize("family", FAMILIES)
def test_every_constant_is_in_its_familys_contract(family):
    headers = [ROOT / "templates" / family / "config.h"]
    for header in headers:
        includes = re.findall(r'#include "(\w+/(?:config|scheduler)\.h)"', header.read_text())
        headers += [ROOT / "templates" / name for name in includes]
    stated = {name for header in headers for name in re.findall(r"\bC::(\w+)", header.read_text())}
    assert {name for each in shipped() if each.family == family for name in each.config()} <= stated


def test_a_constant_of_the_wrong_type_breaks_the_contract(tmp_path):
    generate(tmp_path, [Wgmma()])
    source = tmp_path / Wgmma().record()["file"]
    source.write_text(source.read_text().replace("swap = false", "swap = 0"))
    compiled, report = compile_instance(source)
    assert not compiled and "breaks the contract in templates/wgmma/config.h" in report


def test_only_its_codec_names_a_weight_only_format():
    named = re.compile("|".join(f"Type::{member(element, 'Type')}" for element in PACKED_BITS))
    for path in (ROOT / "templates").rglob("*.*"):
        assert path.parent.name == "formats" or not named.search(path.read_text()), path


class Checkout:
    """A copy of the generator and the templates, to add rows to."""

    def __init__(self, folder):
        self.folder = folder
        for part in ("codegen", "templates"):
            shutil.copytree(ROOT / part, folder / part)

    def add_row(self, table, row):
        path = self.folder / "codegen/vocabulary.py"
        path.write_text(
            re.sub(rf"^({table} = \(.*?)^\)", rf"\1    {row},\n)", path.read_text(), flags=re.MULTILINE | re.DOTALL)
        )

    def append(self, header, code):
        with (self.folder / "templates" / header).open("a") as file:
            file.write(code)

    def compile(self, name):
        """The catalog must come to hold the instance `name` by itself."""
        generator = [sys.executable, "-m", "codegen", "generate", "--out", "out", "--match", name]
        subprocess.run(generator, cwd=self.folder, check=True)
        (source,) = self.folder.glob(f"out/*/{name}.cu")
        return compile_instance(source, self.folder / "templates")


NEW_ACTIVATION = """
namespace gemmsmith {
template <>
struct ActivationFn<Activation::Square> : UpUnchanged {
  GS_DEVICE static float gate(float g, const ActivationConstants&) { return g * g; }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants&) { return 2.f * g; }
};
}
"""

NEW_CODEC = """
#include "formats/codec.cuh"
namespace gemmsmith {
template <Type x_type>
struct Codec<Type::PU4, x_type> {
  GS_DEVICE static uint32_t decode(uint32_t word, int index) {
    return widen_integers<x_type, 5>(word >> 4 * index & 0x000F000F);
  }
};
}
"""


@pytest.mark.parametrize(
    "name",
    ["sm90_activate_any_any_p1_aligned", "sm90_stacked_e4m3_nt_t128x128x128_cooperative_swapped_promoted_square"],
)
def test_an_activation_is_its_row_and_its_struct(tmp_path, name):
    checkout = Checkout(tmp_path)
    checkout.add_row("ACTIVATIONS", 'Activation("square")')
    compiled, report = checkout.compile(name)
    assert not compiled and "activation.cuh must specialise ActivationFn for Activation::Square" in report
    checkout.append("common/activation.cuh", NEW_ACTIVATION)
    compiled, report = checkout.compile(name)
    assert compiled, report


@pytest.mark.parametrize(
    "name",
    [
        "sm90_dense_bf16_pu4_nt_t8x16x128_direct",
        "sm90_stacked_f16_pu4_nt_t32x128x128_cooperative_swapped",
        "sm80_dense_bf16_pu4_nt_t64x128x64_w1x4x1_s4",
    ],
)
def test_a_format_is_its_row_and_its_codec(tmp_path, name):
    checkout = Checkout(tmp_path)
    checkout.add_row("FORMATS", 'Format("uint4_weights", "pu4", HALVES, packing=Packing("uint4", 4, 99))')
    compiled, report = checkout.compile(name)
    assert not compiled and "formats/uint4.cuh: No such file" in report
    checkout.append("formats/uint4.cuh", "#pragma once\n")
    compiled, report = checkout.compile(name)
    assert not compiled and "formats/uint4.cuh must specialise Codec for Type::PU4" in report
    checkout.append("formats/uint4.cuh", NEW_CODEC)
    compiled, report = checkout.compile(name)
    assert compiled, report
