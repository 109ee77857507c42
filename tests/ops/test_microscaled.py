"""MXFP4 and NVFP4 weights: their values, their quantizers, what they refuse, and their saved form."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from moe_support import HALF_ERROR, expected_layer, routed_tokens
from packed_support import E2M1, fp4_values, from_fp4, join_codes, packed
from support import BF16, E4M3, F16, assert_same_bits, relative_error

import gemmsmith as gs

U8 = torch.uint8
SAMPLES = Path(__file__).parents[1] / "support" / "samples"
GROUPS = {"mxfp4": 32, "nvfp4": 16}
formats = pytest.mark.parametrize("format", GROUPS)


def random_parts(format, shape):
    codes = torch.randint(16, shape, dtype=U8)
    groups = (*shape[:-1], -(-shape[-1] // GROUPS[format]))
    scales = torch.randint(*((115, 135) if format == "mxfp4" else (1, 127)), groups, dtype=U8)
    return codes, scales, torch.rand(shape[:-1]) + 0.5 if format == "nvfp4" else None


def assert_same_values(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=0, atol=0, equal_nan=True)


@formats
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_code_with_every_scale_is_exact(format, dtype):
    codes, scales = torch.arange(32, dtype=U8).expand(256, 32) % 16, torch.arange(256, dtype=U8)[:, None]
    scales = scales.expand(256, 32 // GROUPS[format])
    w = from_fp4(format, codes, scales, 0.3, dtype)
    assert (w.format, w.group_size, w.dtype, w.shape) == (format, GROUPS[format], dtype, (256, 32))
    assert_same_values(w.dequantize(), fp4_values(format, codes, scales, 0.3))


@formats
@pytest.mark.parametrize("shape", [(5, 32), (3, 7, 200), (2, 0, 64), (4, 0), (2, 3, 2880)])
def test_the_saved_form_is_the_format_itself(format, shape):
    codes, scales, whole = random_parts(format, shape)
    w = from_fp4(format, codes, scales, whole, F16)
    state = w.state_dict()
    assert state.keys() == {"header", "codes", "scale"} | ({"row_scale"} if format == "nvfp4" else set())
    assert torch.equal(state["codes"], join_codes(codes)) and torch.equal(state["scale"], scales)
    assert whole is None or torch.equal(state["row_scale"], whole)
    loaded = gs.PackedWeight.quantize(torch.zeros(shape), format)
    loaded.load_state_dict(state)
    for twin in (gs.PackedWeight.from_state_dict(state), pickle.loads(pickle.dumps(w)), copy.deepcopy(w), loaded):
        assert twin.dtype == F16
        assert_same_values(twin.dequantize(), fp4_values(format, codes, scales, whole))


@formats
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_version_2_still_opens(device, format, dtype):
    """Each sample is the state of a module that holds two weights, and the values that they stand for."""
    sample, part = safetensors.torch.load_file(SAMPLES / f"packed-v2-{format}_weights.safetensors"), str(dtype)[6:]
    state = {name: tensor for name, tensor in sample.items() if name.startswith(f"{part}.")}
    w = gs.PackedWeight.from_state_dict(state, f"{part}.").to(device)
    first = 2 + 256 * (4 if format == "mxfp4" else 5) + 65536 * (dtype == F16)
    assert state[f"{part}.header"].tolist() == [first, 74, GROUPS[format]] and (w.format, w.dtype) == (format, dtype)
    assert_same_values(w.dequantize().cpu(), sample[f"expected.{part}"])
    assert all(torch.equal(each.cpu(), state[name]) for name, each in w.state_dict(prefix=f"{part}.").items())


@formats
def test_a_scale_takes_one_byte_whatever_the_cast(format):
    w = gs.PackedWeight.quantize(torch.randn(2, 64, 1024), format).half()
    assert sum(each.nbytes for each in w.buffers()) == 2 * 64 * (512 + 1024 // GROUPS[format] + 4)


@formats
@pytest.mark.parametrize("k", [1, 33, 256])
def test_quantize_takes_the_nearest_code(format, k):
    values = torch.randn(3, 9, k) * torch.tensor([1e-3, 1, 50])[:, None, None]
    w = gs.PackedWeight.quantize(values, format)
    state = w.state_dict()
    steps = fp4_values(format, torch.full(values.shape, 2), state["scale"], state.get("row_scale"))
    least = (values.abs()[..., None] - steps[..., None] * E2M1[:8]).abs().amin(-1)
    assert ((w.dequantize() - values).abs() <= least + 1e-6 * steps).all()
    assert (values.abs() <= 7 * steps).all()
    assert (w.dequantize() - values).norm() < 0.13 * values.norm()


@formats
def test_quantize_keeps_what_the_format_holds_and_marks_what_it_cannot(format):
    values = E2M1.float().repeat(3, 4) * 448
    values = values if format == "nvfp4" else values / 7
    values[1, :32], values[2, 40] = 0, torch.inf
    found = gs.PackedWeight.quantize(values, format).dequantize()
    assert torch.equal(found[:2], values[:2]) and found[2, 32:48].isnan().all()


def test_quantize_rounds_a_tiny_group_as_float16_needs():
    values = torch.tensor([4.0, 2.0**-25, 2.0**-40]).repeat_interleave(32)[None]
    assert torch.equal(gs.PackedWeight.quantize(values, "mxfp4").dequantize(), values)
    assert gs.PackedWeight.quantize(values, "mxfp4", dtype=F16).dequantize()[0, ::32].tolist() == [4, 2.0**-25, 0]


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("tokens", [1, 16, 100, 1500])
def test_a_layer_of_gpt_oss(format, tokens):
    shapes = {"gate_up": (8, 5760, 2880), "down": (8, 2880, 2880)}
    stored = {name: packed(shape, format, BF16, "cuda", gain=0.06) for name, shape in shapes.items()}
    options = {f"{name}_bias": torch.randn(shape[:2], device="cuda").to(BF16) for name, shape in shapes.items()}
    options |= {"activation": "swiglu_clamped", "interleaved": True}
    inputs = routed_tokens(tokens, 2880, 8, 4, "cuda")
    answer = expected_layer(*inputs, **{name: each.expected for name, each in stored.items()}, **options)
    assert relative_error(gs.moe.experts(*inputs, **stored, **options), answer) < HALF_ERROR


def test_a_global_scale_is_a_number_or_one_for_each_expert_or_row():
    codes, scales, _ = random_parts("nvfp4", (3, 4, 32))
    unscaled, each = fp4_values("nvfp4", codes, scales, 1.0), torch.tensor([0.5, 2, 8])
    for given, factor in ((2.0, 2), (torch.tensor(2.0), 2), (each, each[:, None, None])):
        w = gs.PackedWeight.from_nvfp4(join_codes(codes), scales.view(E4M3), given)
        assert_same_values(w.dequantize(), unscaled * factor)
    gate, up = (from_fp4("nvfp4", codes, scales, whole) for whole in (each, 4.0))
    assert_same_values(gs.PackedWeight.cat([gate, up]).dequantize(), torch.cat([gate.dequantize(), 4 * unscaled], 1))


def test_scales_too_far_apart_to_be_exact_are_refused():
    codes = torch.ones(1, 64, dtype=U8)

    def apart(span, dtype):
        return from_fp4("mxfp4", codes, torch.tensor([[140, 140 - span]], dtype=U8), None, dtype)

    x = torch.eye(64)[[40]]
    assert gs.gemm(x.half(), apart(24, F16), out_dtype=torch.float32).item() == 2.0**-12
    assert gs.gemm(x.bfloat16(), apart(133, BF16), out_dtype=torch.float32).item() == 2.0**-121
    for span, dtype in ((25, F16), (134, BF16)):
        with pytest.raises(ValueError, match=rf"differ by a factor of 2\^{span}, and {dtype}"):
            apart(span, dtype)
    with pytest.raises(ValueError, match=r"x is torch\.float16.*use torch\.bfloat16"):
        gs.gemm(x.half(), apart(25, BF16))
    codes[:, 32:] = 8  # a group of zeros may have any scale
    assert not apart(140, F16).dequantize()[:, 32:].any()


def test_bad_parts_are_refused():
    codes, scales = torch.zeros(2, 4, 32, dtype=U8), torch.zeros(2, 4, 4, dtype=U8)
    with pytest.raises(ValueError, match=r"scales must be shaped \[2, 4, 2\]"):
        gs.PackedWeight.from_mxfp4(codes, scales)
    with pytest.raises(TypeError, match="scales"):
        gs.PackedWeight.from_nvfp4(codes, scales.float(), 1.0)
    with pytest.raises(ValueError, match="global_scale must be shaped"):
        gs.PackedWeight.from_nvfp4(codes, scales, torch.ones(4))
    with pytest.raises(ValueError, match="group_size must be 16"):
        gs.PackedWeight.quantize(codes.float(), "nvfp4", group_size=32)
    with pytest.raises(ValueError, match="from_mxfp4"):
        gs.PackedWeight(codes, scales.float(), format="mxfp4")


KINDS = [("mxfp4", None), ("nvfp4", None), ("int4", 32), ("int8", None), ("fp8", 32)]


@pytest.mark.parametrize(("format", "group_size"), KINDS)
def test_narrow_cuts_experts_rows_and_columns(format, group_size):
    w = gs.PackedWeight.quantize(torch.randn(4, 10, 300), format, group_size=group_size)
    for cut in ((0, 1, 2), (1, 3, 5), (-2, 10, 0), (2, 96, 64), (-1, 160, 140), (2, 32, 7)):
        part = w.narrow(*cut)
        assert_same_values(part.dequantize(), w.dequantize().narrow(*cut))
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in part.buffers())
    with pytest.raises(ValueError, match="beyond the shape"):
        w.narrow(1, 8, 3)
    if w.group_size:
        with pytest.raises(ValueError, match="multiple of the group size"):
            w.narrow(2, 8, 32)


@pytest.mark.parametrize(("format", "group_size"), KINDS)
def test_a_stack_is_filled_part_by_part(format, group_size):
    parts = [gs.PackedWeight.quantize(torch.randn(6, 160), format, group_size=group_size) for _ in range(4)]
    whole = parts[0]._empty((2, 12))
    for i, part in enumerate(parts):
        whole._assign((i // 2, slice(i % 2, None, 2)), part)
    expected = torch.stack([each.dequantize() for each in parts]).view(2, 2, 6, 160).transpose(1, 2)
    assert_same_bits(whole.dequantize(), expected.reshape(2, 12, 160))
