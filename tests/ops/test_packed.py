"""PackedWeight itself: its quantizer, importers, rounding, casts and saved form."""

import copy
import io
import itertools
import pickle
import random

import pytest
import safetensors.torch
import torch
from packed_support import GROUP_SIZES, I8, RANGES, packed
from support import ACCURATE, BF16, E4M3, F16, F32, SAMPLES, assert_same_bits, label, relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gemmsmith as gs
from gemmsmith import PackedWeight
from gemmsmith._formats import layout

formats = pytest.mark.parametrize("format", RANGES)
halves = pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
U8 = torch.uint8


def random_shape():
    return (*random.choice([(), (0,), (3,)]), *(random.choice([0, 1, 7, 32, 33, 128, 200, 257]) for _ in range(2)))


def nibbles(codes):
    codes = torch.nn.functional.pad(codes.long() % 16, (0, codes.shape[-1] % 2))
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(U8)


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(actual[name].cpu(), tensor.cpu())


@formats
def test_any_shape_dequantizes_and_reloads_exactly(device, format, monkeypatch):
    monkeypatch.setattr(layout, "CHUNK", 5000)
    for _ in range(30):
        shape, size, dtype = random_shape(), random.choice(GROUP_SIZES), random.choice([BF16, F16])
        w = packed(shape, format, dtype, device, size, zero_points=random.random() < 0.5)
        assert (w.shape, w.format, w.group_size, w.dtype, w.device.type) == (shape, format, size, dtype, device)
        assert torch.equal(w.dequantize(), w.expected)
        assert torch.equal(w.dequantize(dtype), w.expected.to(dtype))
        assert torch.equal(PackedWeight.from_state_dict(w.state_dict()).dequantize(), w.expected)


@halves
@pytest.mark.parametrize("size", GROUP_SIZES)
@pytest.mark.parametrize(("format", "zero_points"), [(f, z) for f in ("int4", "int8") for z in (False, True)])
def test_integer_codes_are_the_nearest(device, format, zero_points, size, dtype):
    w = ((torch.randn(2, 9, 200) + torch.randn(2, 9, 1)) * torch.randn(2, 9, 1).exp()).to(device, dtype)
    w[0, 3] = 0
    found = PackedWeight.quantize(w, format, group_size=size, zero_points=zero_points).dequantize()
    least, most = RANGES[format]
    for exact, rounded in zip(w.float().split(size or 200, -1), found.split(size or 200, -1), strict=True):
        low, high = exact.amin(-1, True).clamp(max=0), exact.amax(-1, True).clamp(min=0)
        step = (high - low) / (most - least) if zero_points else high.maximum(-low) / most
        in_16_bits = torch.finfo(dtype).eps * (high - low) * bool(size)
        assert ((rounded - exact).abs() <= 0.505 * step + in_16_bits).all()


@pytest.mark.parametrize("size", [None, 64])
def test_fp8_codes_are_the_nearest(device, size):
    w = torch.randn(9, 200, device=device)
    error = PackedWeight.quantize(w, "fp8", group_size=size, dtype=F16).dequantize() - w
    assert (error.abs() <= w.abs() * 0.064 + 1e-5).all()


@formats
@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize("m", [2, 150])
def test_nan_and_infinity_stay_in_their_rows_results(device, format, size, m):
    w, x = torch.randn(40, 200, device=device), torch.randn(m, 200, device=device).to(BF16)
    w[3, 199], w[7, 0], w[8, 64] = torch.nan, torch.inf, -torch.inf
    y = gs.gemm(x, PackedWeight.quantize(w, format, group_size=size, zero_points=format == "int4"))
    assert y.isnan().all(0).nonzero().flatten().tolist() == [3, 7, 8]
    assert int(y.isfinite().sum()) == 37 * m


@pytest.mark.parametrize("size", [None, 32])
def test_a_nan_code_is_not_read_as_a_number(device, size):
    codes = torch.ones(4, 64, device=device)
    codes[1, 40], codes[2, 0] = torch.nan, -torch.nan
    w = PackedWeight(codes.to(E4M3), torch.ones(4, 2 if size else 1, device=device), format="fp8", group_size=size)
    y = gs.gemm(torch.ones(1, 64, dtype=BF16, device=device), w)
    assert y[0].nan_to_num(-1).tolist() == [64, -1, -1, 64]


def test_a_scale_per_channel_keeps_float32():
    scale = torch.tensor([1e-9, 1 + 2**-20, 1e9])
    w = PackedWeight(torch.full((3, 1), 255, dtype=U8), scale, torch.ones(3), format="int8", dtype=F16)
    assert torch.equal(w.dequantize()[:, 0], 254 * scale)
    w = PackedWeight.from_fbgemm(torch.full((3, 1), 5, dtype=I8), scale[None], group_size=None)
    assert torch.equal(w.dequantize()[:, 0], 5 * scale)


def test_the_scales_of_groups_round_to_nearest():
    codes, scale = torch.ones(2, 32, dtype=I8), torch.tensor([[1 + 3 * 2**-9], [1 + 2**-9]])
    assert PackedWeight(codes, scale, format="int4", group_size=32).dequantize()[:, 0].tolist() == [1 + 2**-7, 1]


@pytest.mark.parametrize(("scale", "loss"), [(7e4, "overflow"), (9e3, "overflow"), (1e-7, "underflow")])
def test_scales_that_float16_would_lose_are_refused(device, scale, loss):
    codes, scales = torch.full((2, 64), -8, dtype=I8, device=device), torch.full((2, 2), scale, device=device)
    held = PackedWeight(codes, scales, format="int4", group_size=32)
    assert relative_error(held.dequantize(), codes * scale) < 2**-8
    for attempt in (
        lambda: PackedWeight(codes, scales, format="int4", group_size=32, dtype=F16),
        lambda: PackedWeight.quantize(codes * scale, "int4", group_size=32, dtype=F16),
        lambda: PackedWeight.from_fbgemm(codes[:, :32], scales, group_size=32, dtype=F16),
        lambda: gs.gemm(codes.half(), held),
        lambda: gs.gemm(codes.half(), held.half()),
    ):
        with pytest.raises(ValueError, match=rf"{loss}.*float16; use torch.bfloat16"):
            attempt()


@pytest.mark.parametrize("size", GROUP_SIZES)
@pytest.mark.parametrize("bits", [4, 8])
def test_onnx_packing(device, bits, size):
    """With odd counts of rows and of blocks, whose zero points end in half a byte."""
    shape = (2, 5, -(-138 // size)) if size else (2, 5)
    codes, points = (torch.randint(2**bits, each, dtype=U8, device=device) for each in ((2, 5, 138), shape))
    scale, pack = torch.randint(-3, 3, shape, device=device).float().exp2(), nibbles if bits == 4 else torch.clone

    def spread(each):
        return each.repeat_interleave(size, -1)[..., :138] if size else each[..., None]

    for given, meant in ((pack(points), spread(points)), (None, 2 ** (bits - 1))):
        w = PackedWeight.from_onnx(pack(codes), scale, given, bits=bits, block_size=size)
        assert torch.equal(w.dequantize(), (codes.float() - meant) * spread(scale))
    same = PackedWeight(codes, scale, points, format=f"int{bits}", group_size=size)
    assert torch.equal(same.dequantize(), (codes.float() - spread(points)) * spread(scale))


@pytest.mark.parametrize("size", GROUP_SIZES)
@pytest.mark.parametrize("stack", [(), (3,)], ids=label)
def test_fbgemm_packing(device, stack, size):
    codes = torch.randint(-8, 8, (*stack, 6, 202), device=device)
    scale, zero = torch.randn(2, *stack, -(-202 // (size or 202)), 6, device=device).to(BF16)
    spread = [each.mT.repeat_interleave(size or 202, -1)[..., :202].float() for each in (scale, zero)]
    for given, offset in ((zero, spread[1]), (None, 0)):
        w = PackedWeight.from_fbgemm(nibbles(codes).view(I8), scale, given, group_size=size)
        assert torch.equal(w.dequantize(BF16), (codes * spread[0] + offset).to(BF16))


@pytest.mark.parametrize("size", [None, 32])
def test_cat_joins_rows(size):
    parts = [packed((2, n, 70), "int4", F16, "cpu", size) for n in (3, 8)]
    assert torch.equal(PackedWeight.cat(parts).dequantize(), torch.cat([each.expected for each in parts], 1))
    with pytest.raises(ValueError, match="parts may differ only in N"):
        PackedWeight.cat([parts[0], packed((2, 3, 69), "int4", F16, "cpu", size)])


def test_views_and_parameters_pack_as_their_copies_do():
    w = torch.nn.Parameter(torch.randn(2, 140, 9).mT[..., ::2])
    before = w.detach().clone()
    found, expected = (PackedWeight.quantize(each, "int4", group_size=32) for each in (w, before.contiguous()))
    assert_same_state(found.state_dict(), expected.state_dict())
    assert torch.equal(w, before) and not found.dequantize().requires_grad


def test_packing_makes_no_large_temporary(monkeypatch):
    monkeypatch.setattr(layout, "CHUNK", 4096)
    w, made = torch.randn(8, 64, 256).to(BF16), set()

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            made.update(each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each))
            return result

    with Sizes():
        PackedWeight.quantize(w, "int4", group_size=32, zero_points=True).state_dict()
    large = [each.nbytes() for each in made if each.nbytes() > 4 * 4096 and each is not w.untyped_storage()]
    assert large == [w.numel() // 2] * 2  # the codes and their saved form


def holder(format, size, device="cpu", dtype=BF16):
    return torch.nn.ModuleDict({"w": packed((24, 75), format, dtype, device, size)})


@formats
@pytest.mark.parametrize("size", [None, 32])
def test_a_state_dict_loads_in_place(device, format, size):
    source, target = holder(format, size), holder(format, size, device)
    addresses = [each.data_ptr() for each in target.buffers()]
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())))
    assert [each.data_ptr() for each in target.buffers()] == addresses
    assert torch.equal(target.w.dequantize().cpu(), source.w.expected)
    assert_same_state(target.state_dict(), source.state_dict())


def test_weights_without_memory_load_later():
    source = holder("int4", 32)
    for load in (
        lambda m, s: m.load_state_dict(s, assign=True),
        lambda m, s: m.to_empty(device="cpu").load_state_dict(s),
    ):
        target = torch.nn.ModuleDict(
            {"w": PackedWeight.quantize(torch.empty(24, 75, device="meta"), "int4", group_size=32)}
        )
        with pytest.raises(RuntimeError, match="assign=True"):
            target.load_state_dict(source.state_dict())
        load(target, source.state_dict())
        assert torch.equal(target.w.dequantize(), source.w.expected)


SPOILT = {
    "version": (lambda s: s | {"w.header": torch.tensor([3 + 256, 75, 32])}, "version"),
    "k": (lambda s: s | {"w.header": torch.tensor([1, 76, 32])}, r"shape=\[24, 76\]"),
    "missing": (lambda s: {name: each for name, each in s.items() if name != "w.offset"}, "w.offset"),
    "short": (lambda s: s | {"w.scale": s["w.scale"][1:]}, "w.scale must be shaped"),
    "cast": (lambda s: s | {"w.scale": s["w.scale"].float()}, "w.scale must be"),
    "format": (lambda _: holder("int8", 32).state_dict(), "format=int8"),
    "group": (lambda _: holder("int4", 64).state_dict(), "group_size=64"),
}


@pytest.mark.parametrize("case", SPOILT)
def test_a_state_that_does_not_fit_changes_nothing(case):
    target, (spoil, cause) = holder("int4", 32), SPOILT[case]
    with pytest.raises(RuntimeError, match=cause):
        target.load_state_dict(spoil(holder("int4", 32).state_dict()), strict=False)
    assert torch.equal(target.w.dequantize(), target.w.expected)


@formats
def test_pickles_and_copies_hold_the_plain_form(device, format):
    w, file = packed((2, 9, 75), format, BF16, device, 32).eval(), io.BytesIO()
    torch.save(w, file)
    with torch.serialization.safe_globals([PackedWeight]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.load(io.BytesIO(file.getvalue()), "meta", weights_only=False).shape == w.shape
    for each in (loaded, pickle.loads(pickle.dumps(w)), copy.deepcopy(w)):
        assert torch.equal(each.dequantize(), w.expected) and not each.training
    assert b"_packed" not in pickle.dumps(w) and b"_pairs" not in pickle.dumps(w)


def test_version_1_still_opens():
    state = {
        "groups.header": torch.tensor([1, 33, 32]),
        "groups.codes": torch.tensor([[0x78, 0x1F, *[0] * 14, 0x0D]], dtype=U8),
        "groups.scale": torch.tensor([[0.5, 2]], dtype=BF16),
        "groups.offset": torch.tensor([[1, -1]], dtype=BF16),
        "channels.header": torch.tensor([1, 3, 0]),
        "channels.codes": torch.tensor([[[-128, 0, 127]]], dtype=I8),
        "channels.scale": torch.ones(1, 1, 1, dtype=F16),
        "channels.offset": torch.full((1, 1, 1), -2, dtype=F16),
        "channels.row_scale": torch.tensor([[0.25]]),
        "fp8.header": torch.tensor([1, 2, 64]),
        "fp8.codes": torch.tensor([[448, -0.125]]).to(E4M3),
        "fp8.scale": torch.tensor([[0.5]], dtype=BF16),
        "fp8.offset": torch.zeros(1, 1, dtype=BF16),
    }
    values = {
        "groups": [[-3, 4.5, 0.5, 1.5, *[1] * 28, -7]],
        "channels": [[[-32.5, -0.5, 31.25]]],
        "fp8": [[224, -0.0625]],
    }
    module = torch.nn.ModuleDict({name: PackedWeight.from_state_dict(state, f"{name}.") for name in values})
    assert {name: each.dequantize().tolist() for name, each in module.items()} == values
    headers = {"groups.header": [258, 33, 32], "channels.header": [514, 3, 0], "fp8.header": [770, 2, 64]}
    assert_same_state(module.state_dict(), state | {name: torch.tensor(each) for name, each in headers.items()})
    with torch.serialization.safe_globals([PackedWeight]):
        pickled = torch.load(SAMPLES / "packed-v1.pt")
    assert {name: each.dequantize().tolist() for name, each in pickled.items()} == values


NUMBERS = {"int4": 1, "int8": 2, "fp8": 3}


@formats
@pytest.mark.parametrize("size", [None, 32])
def test_the_saved_form_names_its_format(format, size):
    header = holder(format, size).state_dict()["w.header"]
    assert (header.dtype, header.tolist()) == (torch.int64, [2 + 256 * NUMBERS[format], 75, size or 0])


def assert_header_refused(format, header, cause):
    """By both ways of loading. The module keeps its weights."""
    target, state = holder(format, 32), holder(format, 32).state_dict() | {"w.header": torch.tensor(header)}
    with pytest.raises((TypeError, ValueError), match=cause):
        PackedWeight.from_state_dict(state, "w.")
    with pytest.raises(RuntimeError, match=cause):
        target.load_state_dict(state)
    assert torch.equal(target.w.dequantize(), target.w.expected)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        *(
            ([2 + 256 * number, 75, 32], f"header gives the format {number}, which .* not know")
            for number in (0, -1, 99)
        ),
        ([3 + 256, 75, 32], r"header gives the version 3, .* only 1 to 2"),
        ([3, 75, 32, 1, 0], "header gives the version 3"),
        ([258, 75, 32, 1], r"header must be shaped \[3\]"),
        ([1, 75, 32, 1], r"header must be shaped \[3\]"),
    ],
)
def test_a_header_that_this_release_does_not_know_is_refused(header, cause):
    assert_header_refused("int4", header, cause)


@pytest.mark.parametrize(("format", "claimed"), list(itertools.permutations(NUMBERS, 2)))
def test_a_format_that_contradicts_the_codes_is_refused(format, claimed):
    assert_header_refused(format, [2 + 256 * NUMBERS[claimed], 75, 32], r"w\.codes must be .*(int8|e4m3)")


@formats
@pytest.mark.parametrize(("part", "size", "dtype"), [("groups", 32, BF16), ("channels", None, F16)], ids=label)
def test_version_2_still_opens(device, format, part, size, dtype):
    """Each sample is the state of a module that holds two weights, and the values that they stand for."""
    sample = safetensors.torch.load_file(SAMPLES / f"packed-v2-{format}_weights.safetensors")
    state = {name: tensor for name, tensor in sample.items() if name.startswith(f"{part}.")}
    w = PackedWeight.from_state_dict(state, f"{part}.").to(device)
    assert state[f"{part}.header"].tolist() == [2 + 256 * NUMBERS[format], 75, size or 0]
    assert (w.format, w.group_size, w.dtype) == (format, size, dtype)
    assert_same_bits(w.dequantize().cpu(), sample[f"expected.{part}"])
    assert_same_state(w.state_dict(prefix=f"{part}."), state)


CASTS = {
    "half": lambda m: m.half(),
    "float": lambda m: m.float(),
    "there and back": lambda m: m.half().double().bfloat16(),
    "type": lambda m: m.type(F32),
    "memory format": lambda m: m.to(memory_format=torch.channels_last),
    "copy of a cast": lambda m: copy.deepcopy(m.to(F16)),
}


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize("cast", CASTS)
def test_casts_change_nothing(cast, size):
    module, x = holder("fp8", size), torch.randn(5, 75).to(BF16)
    state, y = module.state_dict(), gs.gemm(x, module.w)
    module = CASTS[cast](module)
    assert_same_state(module.state_dict(), state)
    assert_same_bits(gs.gemm(x, module.w), y)


@pytest.mark.parametrize(("own", "other"), [(BF16, F16), (F16, BF16)], ids=label)
def test_activations_of_the_other_type(device, own, other):
    module, x = holder("int4", 32, device, own), torch.randn(30, 75).to(device, other)
    y = gs.gemm(x, module.w)
    assert y.dtype == other and relative_error(y, x.double() @ module.w.expected.double().T) < 2 * ACCURATE
    assert_same_bits(gs.gemm(x, module.to(other).w), y)
    for dtype in (own, other):
        loaded, addresses = holder("int4", 32, device, dtype), {each.data_ptr() for each in module.buffers()}
        module.load_state_dict(loaded.state_dict())
        assert {each.data_ptr() for each in module.buffers()} == addresses
        assert_same_state(module.state_dict(), loaded.state_dict())
        for each in (BF16, F16):
            assert_same_bits(gs.gemm(x.to(each), module.w), gs.gemm(x.to(each), loaded.w))


def test_a_state_of_the_other_type_loads_exactly():
    for assign in (False, True):
        module, loaded = holder("int4", 32), holder("int4", 32, dtype=F16)
        module.load_state_dict(loaded.state_dict(), assign=assign)
        assert_same_state(module.state_dict(), loaded.state_dict())


def test_a_functional_call_cannot_pass_for_a_load():
    layer, other = (gs.nn.Linear(packed((8, 64), "int4", BF16, "cpu")) for _ in range(2))
    with pytest.raises(AttributeError, match="load_state_dict"):
        torch.func.functional_call(layer, other.state_dict(), torch.ones(1, 64))


CODES, SCALE = torch.zeros(4, 64, dtype=I8), torch.ones(4)
REFUSALS = [
    (lambda: PackedWeight(CODES, SCALE, format="int3"), ValueError, "format"),
    (lambda: PackedWeight(CODES, SCALE, format="fp8"), TypeError, "codes"),
    (lambda: PackedWeight(CODES + 8, SCALE, format="int4"), ValueError, "codes must lie from -8 to 7"),
    (lambda: PackedWeight(CODES.to(U8) + 16, SCALE, SCALE, format="int4"), ValueError, "codes must lie from 0 to 15"),
    (lambda: PackedWeight(CODES.to(U8), SCALE, format="int4"), ValueError, "zero_point"),
    (lambda: PackedWeight(CODES, SCALE, SCALE[1:], format="int4"), ValueError, "zero_point"),
    (lambda: PackedWeight(CODES, SCALE, format="int4", group_size=32), ValueError, r"scale must be shaped \[4, 2\]"),
    (lambda: PackedWeight(CODES, SCALE, format="int4", group_size=48), ValueError, "group_size"),
    (lambda: PackedWeight(CODES, None, format="int4"), TypeError, "scale"),
    (lambda: PackedWeight(CODES, SCALE.to("meta"), format="int4"), ValueError, "scale is on meta"),
    (lambda: PackedWeight(CODES, SCALE, format="int4", dtype=F32), TypeError, "dtype"),
    (lambda: PackedWeight.quantize(SCALE, "int4"), ValueError, "w must be shaped"),
    (lambda: PackedWeight.quantize(CODES, "int4"), TypeError, "w must be"),
    (lambda: PackedWeight.quantize(CODES.float(), "fp8", zero_points=True), ValueError, "zero_points"),
    (lambda: PackedWeight.from_onnx(CODES, SCALE, bits=8), TypeError, "weights"),
    (lambda: PackedWeight.from_onnx(CODES.to(U8), SCALE, bits=2), ValueError, "bits"),
    (lambda: PackedWeight.from_onnx(CODES.to(U8), SCALE, bits=4, block_size=16), ValueError, "block_size"),
    (lambda: PackedWeight.from_onnx(CODES.to(U8), SCALE, SCALE.to(U8), bits=4), ValueError, "zero_points"),
    (lambda: PackedWeight.from_fbgemm(CODES, SCALE[:, None]), ValueError, r"scale must be shaped \[1, 4\]"),
    (lambda: PackedWeight.cat([CODES]), TypeError, "parts"),
]


@pytest.mark.parametrize(("attempt", "error", "cause"), REFUSALS)
def test_wrong_arguments(attempt, error, cause):
    with pytest.raises(error, match=cause):
        attempt()
