"""Where `tune` gets its shapes: arguments, CSV files and recordings."""

import random

import pytest
import torch
from support import BF16, E4M3
from tune_support import WEIGHTS, arguments, decisions, shape, work_of

import gemmsmith as gs
from gemmsmith.__main__ import main
from gemmsmith._core import settings
from gemmsmith._tools.tune.command import read_shapes
from gemmsmith._tools.tune.shape import HEADER

CLEAN = "m,n,k,groups,weights,layer\n16,4096,14336,,e4m3,down\n2048,768,2048,128,bf16,experts\n"
EXPECTED = [shape(m=16, n=4096, k=14336), shape(m=2048, n=768, k=2048, groups=128, weights="bf16")]
HIGH = bytes(range(128, 256)) * 2  # takes every byte out of ASCII


def read(*words):
    return read_shapes(arguments(*words))


def test_shapes_from_arguments():
    assert read("16x4096x14336", "16X4096X14336") == EXPECTED[:1]
    assert read("768x2048", "--m", "2048", "--groups", "128", "--dtype", "bf16") == EXPECTED[1:]
    assert [each.m for each in read("64x64")] == [2**power for power in range(14)]
    assert read("1x8x8", "--groups=4", "--top-k=2")[0].operator == "experts"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("0x8x8", "0x8x8: m must be from 1"),
        ("8x8x8x8", "neither a file nor a shape"),
        ("4,096x4096", "neither a file nor a shape"),
        ("8x8x8 --tp 2", "--tp applies to a model"),
        ("8x8x8 --m 2", "--m applies to shapes without an M"),
        ("8x8x8 --top-k 2", "experts needs groups"),
        ("8x8x8 --top-k 3 --groups 2", "only 2 experts"),
        ("8x8x8 --operator linear --groups 2", "linear takes no groups"),
        ("8x8x8 --operator linear --weights bf16", "linear takes no bf16 weights"),
        ("8x8x8 --weights int8 --dtype e4m3", "dtype must be int8"),
    ],
)
def test_bad_arguments_are_named(words, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(["tune", *words.split(), "--list"])


SAVED = {
    "bom-crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "unicode-text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": CLEAN.replace("down", "gr\u00f6\u00dfte Schicht").replace(",", ";").encode("cp1252"),
    "title-and-blanks": ("sep=;\nOur layers;;\n;;\n" + CLEAN.replace(",", ";").replace("\n", "\n;;;\n\n")).encode(),
    "typed": CLEAN.upper().replace(",", " , ").replace("BF16", "bfloat16").encode(),
    "thousands": CLEAN.replace("14336", '"14,336"').replace("2048", '"2,048.00"').encode(),
    "german": CLEAN.replace(",", ";").replace("14336", "14.336").replace("128", "128,0").encode(),
    "numpy": ("# " + CLEAN.replace("14336", "1.433600e+04") + "# a note").encode(),
    "notes": b'name,m,n,k,groups,dtype,type\n# 1,16,4096,14336,,,"a\nb"\n#2\n,2048,768,2048,128,torch.bfloat16,2" tall',
    "totals": (CLEAN + "Total,4864,16384,128\nlayer,m,n,k\nSum:,2064,4864,16384").encode(),
    "comments": (CLEAN + "# decode, small\n#32,4096,4096").encode(),
    "joined": (CLEAN + "k,n,m\n14336,4096,16").encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_spreadsheets_save_it(tmp_path, content):
    (path := tmp_path / "shapes.csv").write_bytes(content)
    assert read(path) == EXPECTED


@pytest.mark.parametrize("delimiter", ";,\t|")
def test_no_byte_of_a_name_moves_a_cell(tmp_path, delimiter):
    names = [bytes([byte]) for byte in range(128, 256)] + [random.randbytes(6).translate(HIGH) for _ in range(30)]
    for name in names:
        content = b"name;m;n;k;layers\n%s;16;4096;1024;32\n" % name
        (path := tmp_path / "shapes.csv").write_bytes(content.replace(b";", delimiter.encode()))
        assert read(path) == [shape(m=16, n=4096, k=1024)], name


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1252", "couche cach\u00e9e"),
        ("cp1250", "skryt\u00e1 \u0159ada"),
        ("cp1251", "\u0441\u043b\u043e\u0439"),
        ("utf-8", "\u5c64"),
        ("utf-16", "\u5c64"),
    ],
)
@pytest.mark.parametrize("separator", "\u00a0\u2019")
def test_a_locales_names_and_thousands(tmp_path, encoding, name, separator):
    (path := tmp_path / "shapes.csv").write_text(f"name;m;n;k\n{name};16;4{separator}096;14{separator}336\n", encoding)
    assert read(path) == EXPECTED[:1]


@pytest.mark.parametrize("separator", "\u00a0\u202f\u2019")
def test_a_long_file_in_utf_8_is_not_taken_for_a_code_page(tmp_path, separator):
    row = f"\u00e9;16;4{separator}096;1{separator}024\r\n"
    (path := tmp_path / "shapes.csv").write_text("name;m;n;k\r\n" + row * 30, "utf-8")
    assert read(path) == [shape(m=16, n=4096, k=1024)]


@pytest.mark.parametrize("encoding", ["cp932", "gbk", "cp949", "cp950"])
def test_names_in_an_east_asian_code_page(tmp_path, encoding):
    (path := tmp_path / "shapes.csv").write_text("name,m,n,k\n\u8868\u793a\u80fd\u529b,16,4096,14336\n", encoding)
    assert read(path) == EXPECTED[:1]


def test_a_recording_that_is_cut_anywhere_is_refused_by_its_line(tmp_path):
    first, last = shape(m=8, n=64, k=64), shape(m=16, n=4096, k=4096, weights="bf16", max_sms=120)
    starts = [last.line()[: end + 1] for end in range(len(last.line()))]
    for start in (each for each in starts if not each.endswith(("true", "true,"))):  # as a whole row may end
        (path := tmp_path / "run.csv").write_text(f"{HEADER}\n{first.line()}\n{start}")
        with pytest.raises(ValueError, match=r"run\.csv, line 3: "):
            read(path)
    path.write_text(f"{HEADER}\ngemm,16,4096,40")
    with gs.configure(record=path):
        gs.gemm(*torch.ones(2, 8, 8, dtype=BF16))
    with pytest.raises(ValueError, match="line 2: it is cut off after 4 of"):
        read(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k\n\n1,2,3\n1,two,3", "line 4: n must be a whole number in digits, not 'two'"),
        ("m,n,k\n1,2,-3", "line 2: k must be from 1"),
        ("m,n,k\n1.5,2,3", "line 2: m must be a whole"),
        ("m,n,k\n1,1.64E+04,3", "line 2: n is '1.64E.04', which may have been rounded"),
        ("m,n,k\n#REF!,2,3", "line 2: m must be a whole"),
        ("m;n;k\n4.000;2;3", "line 2: m is '4.000', which may be 4 or 4000"),
        ("m,n,k\n1,4,096,3", "line 2: it has 4 cells"),
        ("m,n,k\n1,2", "line 2: gemm needs k"),
        ("m,n,k\n,2,3", "line 2: m is empty"),
        ("m,n,k,weigths\n1,2,3,int8", "line 2: there is no column 'weigths'; call it weights"),
        ('m,n,k,note\n1,2,3,"big\n4,5,6,x\n', "the quotation mark in line 2 is never closed"),
        ('m,n,k,note\n1,2,3,"big\n4,5,6,"small\n', "the quotation mark in line 2 is never closed"),
        ("m,n,k,groups,top_k,weights,layout\n1,2,3,4,2,bf16,tn", "line 2: layout must be nt or nn for experts"),
        ("m,n,k,groups,top_k,gated,interleaved\n1,2,3,4,2,no,yes", "line 2: only gated experts"),
        ("m,n,k\n16.384,2,3", "line 2: m must be a whole"),
        ("m,n,k,N\n1,2,3,4", "line 1: there are two columns n"),
        ("m,n,k,weights\n1,2,3,fp4", "line 2: weights must be one of"),
        ("m,n,k,fast_accum\n1,2,3,maybe", "line 2: fast_accum must be true or false"),
        ("1,2,3", "has no header"),
        ("", "has no header"),
        ("PK\x03\x04\x00\x00\xff\xfe", "has no header"),
        ("m,n,k\n", "no shapes in"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, text, message):
    (path := tmp_path / "shapes.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=message):
        read(path)


def random_columns():
    stored, operator = random.choice(list(WEIGHTS)), random.choice(["gemm", "linear", "grouped", "padded", "experts"])
    halves = stored in ("bf16", "f16")
    if halves and operator == "linear":
        operator = "wgrad"
    columns = {"operator": operator, "weights": stored, "m": random.choice([8, 40]), "n": 144, "k": 272}
    if operator not in ("gemm", "linear"):
        columns["groups"] = 3
    if operator == "experts":
        columns |= {"top_k": 2, "activation": random.choice(["silu", "relu2"]), "gated": random.random() < 0.7}
        columns["interleaved"] = columns["gated"] and random.random() < 0.5
    else:
        columns["out_dtype"] = random.choice([None, "f32"])
        columns["max_sms"] = None if operator == "linear" else random.choice([None, 4])
    if operator != "wgrad":
        layouts = ["nt", "nn", "tn"][: 2 + (operator == "gemm")] if halves else [None]
        columns |= {"fast_accum": random.random() < 0.7, "layout": random.choice(layouts)}
    return columns


def test_a_recording_gives_back_the_shapes_that_were_called(tmp_path, capsys):
    called = [random_columns() for _ in range(80)]
    with gs.configure(record=(path := tmp_path / "run.csv")):
        for columns in called:
            assert work_of(**columns).fault() is None, columns
    assert read(path) == list(dict.fromkeys(shape(**columns) for columns in called))
    main(["tune", str(path), "--list"])
    assert capsys.readouterr().out == path.read_text()


def test_a_recording_is_short_and_outlasts_its_process(tmp_path):
    x, w, path = torch.ones(300, 16, dtype=BF16), torch.ones(8, 16, dtype=BF16), tmp_path / "run.csv"
    with gs.configure(record=path):
        for rows in range(300):
            gs.gemm(x[:rows], w)
    gs.gemm(x, w[:4])
    with gs.configure(record=path):
        gs.gemm(x.view(3, 100, 16), w[:2])
    *first, last = read(path)
    assert (last.m, last.n) == (300, 2) and {each.n for each in first} == {8}
    assert len(first) < 35 and all(any(each.m <= m < 1.2 * each.m for each in first) for m in range(1, 300))


def test_a_recording_may_be_taken_away_or_saved_again(tmp_path):
    x, path = torch.ones(9, 16, dtype=BF16), tmp_path / "run.csv"
    with gs.configure(record=path):
        gs.gemm(x, x)
        path.unlink()
        gs.gemm(x[:2], x)
    path.write_text(path.read_text().replace(",max_sms", "").replace(",\n", "\r\n").strip(), encoding="utf-8-sig")
    with gs.configure(record=path):
        gs.gemm(x[:3], x, max_sms=2)
    assert [(each.m, each.max_sms) for each in read(path)] == [(2, None), (3, 2)]
    with pytest.raises(ValueError, match="--weights applies to shapes that do not say"):
        read(path, "--weights", "int8")


def test_recording_leaves_another_file_alone(tmp_path):
    (path := tmp_path / "notes.csv").write_text(CLEAN)
    with pytest.raises(ValueError, match="is no recording"):
        gs.configure(record=path)
    with pytest.raises(ValueError, match="cannot record to"):
        gs.configure(record=path / "below")
    assert path.read_text() == CLEAN


@pytest.mark.parametrize("m", [1, 500])
def test_a_shape_takes_the_decisions_that_the_modules_take(pretended, m):
    def stored(*sizes):
        return torch.empty(sizes, dtype=E4M3), torch.empty(sizes[:-1])

    def problems(call):
        return [each[:3] for each in decisions(call, settings.Settings())]

    x, (gate_up, gate_up_scale), (down, down_scale) = (
        torch.empty(m, 256, dtype=BF16),
        stored(8, 256, 256),
        stored(8, 256, 128),
    )
    linear, experts = (
        gs.nn.Linear(*stored(512, 256), torch.empty(512)),
        gs.Experts(gate_up, down, gate_up_scale, down_scale),
    )
    routing = torch.empty(m, 2, dtype=torch.int64), torch.empty(m, 2)
    assert problems(lambda: linear(x[None])) == problems(work_of(operator="linear", m=m, n=512, k=256).calls[0]) != []
    assert problems(lambda: experts(x, *routing)) == problems(work_of(m=m, n=128, k=256, groups=8, top_k=2).calls[0])
