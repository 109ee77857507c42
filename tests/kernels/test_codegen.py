"""The generator and its command line."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from codegen import structs
from codegen.__main__ import main
from codegen.catalog import shipped
from codegen.families import Direct, Wgmma
from codegen.families.wgmma import SHARED_LIMIT
from codegen.generate import drift, generate, render
from codegen.spec import IllegalInstanceError

GENERATED = Path(__file__).parents[2] / "generated"


def names_in(folder):
    return [instance["name"] for instance in json.loads((folder / "manifest.json").read_text())["instances"]]


def test_committed_output_has_not_drifted():
    assert drift(GENERATED, render(shipped())) == ([], [])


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
        ("--groups dense --tile 128x256 --promote yes", "registers"),
        ("--tile 128x256 --schedule split_k", "stages"),
        ("--dtype e4m3 --layout nn", "K contiguous"),
        ("--dtype bf16 --layout nn --tile 128x96", "multiple of 64"),
        ("--schedule split_k --cluster 2x1", "multicast"),
        ("--groups dense --activation gelu", "stacked"),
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
