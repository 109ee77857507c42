"""Weights of 4 or 8 bits that are multiplied by 16-bit activations."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .._core import checks
from .._core.buffers import register_unsaved
from .._core.public import public
from . import layout, scales, sources, stored
from .layout import Arranged, Index, Scheme
from .weights import Microscaled, weight_only_named

OTHER = {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}


@public("gemmsmith")
class PackedWeight(torch.nn.Module):
    """`(codes - zero_point) * scale`, to give in the place of `w` to `gemm`, `linear`, `grouped_gemm` and `Experts`.

    It copies the weights into the order that kernels read. As a module it moves, saves and loads with any module that
    holds it, and a cast never changes what is saved. docs/formats.md has the rounding and the saved form.

    Args:
        codes: `[N, K]` or `[E, N, K]`, one to an element, in int8, uint8 or `torch.float8_e4m3fn`.
        scale: `[..., N]`, or with groups `[..., N, ceil(K / group_size)]`.
        zero_point: shaped like `scale`. Unsigned codes need one.
        format: "int4_weights", "int8_weights" or "fp8_weights"; here "int4", "int8" and "fp8" are short for those.
            `from_mxfp4` and `from_nvfp4` take the codes of the other two formats.
        group_size: 32, 64 or 128 elements of K; None for a scale per channel.
        dtype: of the activations, to which the scales of groups are rounded. By default that of `scale`, or
            bfloat16 if that is float32.
    """

    def __init__(
        self,
        codes: Tensor,
        scale: Tensor,
        zero_point: Tensor | None = None,
        *,
        format: str,
        group_size: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._take(sources.of_codes(codes, scale, zero_point, format, group_size, dtype))

    @classmethod
    def quantize(
        cls,
        w: Tensor,
        format: str,
        *,
        group_size: int | None = None,
        zero_points: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Rounds `w` to the nearest codes. `zero_points` spreads integer codes from each group's least to its most."""
        return cls._blank()._take(sources.of_floats(w, format, group_size, zero_points, dtype))

    @classmethod
    def from_mxfp4(cls, codes: Tensor, scales: Tensor, *, dtype: torch.dtype | None = None) -> Self:
        """Takes MXFP4 weights, which mean `code * 2 ** (scale - 127)`.

        Args:
            codes: `[..., N, K / 2]` in uint8: two e2m1 codes to a byte, the even one in its low half.
            scales: `[..., N, ceil(K / 32)]` in e8m0, or as its bytes.
            dtype: of the activations; bfloat16 by default.
        """
        return cls._blank()._take(sources.of_microscaled("mxfp4", codes, scales, None, dtype))

    @classmethod
    def from_nvfp4(
        cls, codes: Tensor, scales: Tensor, global_scale: Tensor | float, *, dtype: torch.dtype | None = None
    ) -> Self:
        """Takes NVFP4 weights, which mean `code * scale * global_scale`.

        Args:
            codes, dtype: as for `from_mxfp4`.
            scales: `[..., N, ceil(K / 16)]` in e4m3, or as its bytes.
            global_scale: a number, or one for each expert or for each row.
        """
        return cls._blank()._take(sources.of_microscaled("nvfp4", codes, scales, global_scale, dtype))

    @classmethod
    def from_onnx(
        cls,
        weights: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        *,
        bits: int,
        block_size: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Takes one projection of ONNX Runtime's QMoE, not prepacked. `cat` joins fc1 and fc3.

        Args:
            weights: `[E, N, K * bits / 8]` in uint8.
            scales: `[E, N]`, or with blocks `[E, N, ceil(K / block_size)]`.
            zero_points: like `scales`, but in uint8 and packed along the last dimension as the weights are.
        """
        return cls._blank()._take(sources.of_onnx(weights, scales, zero_points, bits, block_size, dtype))

    @classmethod
    def from_fbgemm(
        cls,
        wq: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        group_size: int | None = 128,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Takes the int4 weights of FBGEMM or MSLK, not preshuffled, which mean `code * scale + zero`.

        Args:
            wq: `[..., N, K / 2]`.
            scale, zero: `[..., ceil(K / group_size), N]`.
        """
        return cls._blank()._take(sources.of_fbgemm(wq, scale, zero, group_size, dtype))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Takes what `state_dict` gave. In that of a module which holds it as `down`, `prefix` is `"down."`."""
        return cls._blank()._take(stored.read(state, prefix))

    @classmethod
    def cat(cls, parts: Sequence["PackedWeight"]) -> Self:
        """Joins weights along N, as a gate and an up projection make `gate_up`."""
        if not isinstance(parts, Sequence) or not parts or not all(isinstance(each, PackedWeight) for each in parts):
            raise TypeError("parts must be a list of one PackedWeight or more")
        if len({(each._scheme, each.shape[:-2], each.dtype, each.device) for each in parts}) > 1:
            raise ValueError(f"parts may differ only in N, not as {[(each, each.device) for each in parts]}")
        codes, pairs, row_scales = zip(*(each._arranged() for each in parts), strict=True)
        row_scale = None if row_scales[0] is None else torch.cat(row_scales, -1)
        joined = Arranged(torch.cat(codes, -2), torch.cat(pairs, -1), row_scale)
        cast = any(each._cast_pairs is not None for each in parts)
        return cls._blank()._hold(joined, parts[0]._scheme, parts[0].dtype, cast)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A copy of `length` experts, rows or columns from `start` on. Along K, `start` must begin a group."""
        rank = len(self.shape)
        for name, value, least in (("dim", dim, -rank), ("start", start, 0), ("length", length, 0)):
            checks.whole(name, value, least)
        if dim >= rank or start + length > self.shape[dim]:
            raise ValueError(f"{start} to {start + length} of dim {dim} is beyond the shape {list(self.shape)}")
        cast = self._cast_pairs is not None
        if dim % rank == rank - 1:
            source = sources.of_columns(self._arranged(), self._scheme, self.dtype, start, length)
            return self._blank()._take(source, cast)
        index = (slice(None),) * (dim % rank) + (slice(start, start + length),)
        return self._blank()._hold(layout.select(self._arranged(), index), self._scheme, self.dtype, cast)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights that activations of `self.dtype` are multiplied by."""
        checks.dtype_in("dtype", dtype, checks.FLOATS)
        return layout.dequantize(self._arranged(), self._scheme, dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._codes.shape[:-1], self._scheme.k))

    @property
    def format(self) -> str:
        return self._scheme.format.short_name

    @property
    def group_size(self) -> int | None:
        return self._scheme.group_size or None

    @property
    def dtype(self) -> torch.dtype:
        """The type of the activations that it was packed for."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, format={self.format}, group_size={self.group_size}, dtype={self.dtype}"

    _dtype: torch.dtype
    _codes: Tensor
    _pairs: Tensor
    _row_scale: Tensor | None
    _cast_pairs: Tensor | None  # in the other 16-bit type, kept since a cast to it; bytes of scales serve both

    @classmethod
    def _blank(cls) -> Self:
        self = cls.__new__(cls)
        torch.nn.Module.__init__(self)
        return self

    def _take(self, source: sources.Source, cast: bool = False) -> Self:
        weights = layout.allocate(source.rows, source.scheme, source.dtype, source.device)
        layout.fill(weights, source.scheme, source.read)
        if objection := scales.span_objection(weights, source.scheme, source.dtype):
            raise ValueError(objection)
        return self._hold(weights, source.scheme, source.dtype, cast)

    def _hold(self, weights: Arranged, scheme: Scheme, dtype: torch.dtype, cast: bool = False) -> Self:
        self._float16_objection = scales.float16_objection(weights, scheme)  # a call may not wait for it
        return self._register(weights, scheme, dtype, cast)

    def _register(self, weights: Arranged, scheme: Scheme, dtype: torch.dtype, cast: bool = False) -> Self:
        self._scheme, self._options = scheme, (scheme.format.w_dtype, scheme.k, scheme.group_size)
        self._dtype = dtype
        cast_pairs = weights.pairs.to(OTHER[dtype]) if cast and weights.pairs.dtype == dtype else None
        for name, tensor in zip(("_codes", "_pairs", "_row_scale", "_cast_pairs"), (*weights, cast_pairs), strict=True):
            register_unsaved(self, name, tensor)
        return self

    def _empty(self, rows: Sequence[int]) -> Self:
        """Weights like these but with `[N]` or `[E, N]` rows, all of which `_assign` must then fill."""
        new = self._blank()
        new._float16_objection = None
        return new._register(layout.allocate(rows, self._scheme, self.dtype, self.device), self._scheme, self.dtype)

    def _assign(self, index: Index, part: "PackedWeight") -> None:
        """Copies `part` to the experts and rows that `index` picks, as `whole[index] = part` would for tensors."""
        if (part._scheme, part.dtype, part.shape[:-1]) != (self._scheme, self.dtype, self._codes[index].shape[:-1]):
            raise ValueError(f"a {part} does not fit {index} of a {self}")
        layout.assign(self._arranged(), index, part._arranged())
        self._float16_objection = self._float16_objection or part._float16_objection
        if self._cast_pairs is not None:
            layout.by_row(self._cast_pairs)[index] = layout.by_row(part._pairs)

    def _saved(self) -> dict[str, Tensor]:
        return stored.write(self._arranged(), self._scheme, self.dtype)

    def _arranged(self) -> Arranged:
        return Arranged(self._codes, self._pairs, self._row_scale)

    def _operands(self, x: Any) -> tuple[Any, Any, Any]:
        """The codes, pairs and row scales for a product with `x`. Every call passes here, and attributes are slow."""
        held: Any = self._buffers
        pairs = held["_pairs"]
        if isinstance(x, Tensor) and x.dtype != self._dtype:
            pairs = self._pairs_for(x)
        return held["_codes"], pairs, held["_row_scale"]

    def _pairs_for(self, x: Tensor) -> Tensor:
        kind = "cuda" if x.is_cuda else "cpu"
        narrowed = x.dtype == torch.float32 and torch.is_autocast_enabled(kind)
        if (dtype := torch.get_autocast_dtype(kind) if narrowed else x.dtype) != OTHER[self.dtype]:
            return self._pairs
        if self._float16_objection:
            raise ValueError(f"x is {dtype}, which its PackedWeight cannot take: {self._float16_objection}")
        if isinstance(self._scheme.format, Microscaled):
            return self._pairs
        return self._pairs.to(dtype) if self._cast_pairs is None else self._cast_pairs

    def _experts(self, some: slice) -> Self:
        """A copy of some of the matrices."""
        chosen = range(self.shape[0])[some]
        return self.narrow(0, chosen.start, len(chosen))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves, but never casts. A cast to the other 16-bit type adds scales of that type beside the exact ones."""
        probe = fn(self._pairs.new_empty(0, dtype=self.dtype))
        if probe.dtype == OTHER.get(self._pairs.dtype) and self._cast_pairs is None:
            register_unsaved(self, "_cast_pairs", self._pairs.to(probe.dtype))
        casts_integers = fn(self._codes.new_empty(0)).dtype != torch.uint8  # as Module.type does
        for name, tensor in self._buffers.items():
            if tensor is not None:
                bits = tensor.view(checks.BITS[tensor.itemsize])
                self._buffers[name] = tensor.to(probe.device) if casts_integers else fn(bits).view(tensor.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: each for name, each in self._saved().items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: Any, errors: Any
    ) -> None:
        names = [prefix + name for name in stored.names(self._scheme)]
        unexpected.extend(name for name in state if name.startswith(prefix) and name not in names)
        missing.extend(name for name in names if name not in state)
        if any(name in state for name in names):
            try:
                self._load(stored.read(state, prefix), prefix, metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                errors.append(str(error))

    def _load(self, source: sources.Source, prefix: str, assign: bool) -> None:
        new = self._blank()._take(source)
        if (new.shape, new._scheme) != (self.shape, self._scheme):
            raise ValueError(f"{prefix}codes and its scales hold a {new}, but the module has a {self}")
        # The saved type becomes its own, and the types that it had stay where captured graphs read them.
        pairs = {each.dtype: each for each in (self._pairs, self._cast_pairs) if each is not None}
        if assign:
            self._hold(new._arranged(), new._scheme, new.dtype, OTHER[new.dtype] in pairs)
            return
        if self._codes.is_meta:
            raise ValueError(f"{prefix}codes cannot be copied to the meta device; load with assign=True")
        pairs.setdefault(new._pairs.dtype, torch.empty_like(self._pairs, dtype=new._pairs.dtype))
        copies = [(self._codes, new._codes), *((each, new._pairs) for each in pairs.values())]
        for own, loaded in (*copies, (self._row_scale, new._row_scale)):
            if own is not None and loaded is not None:
                own.copy_(loaded)
        self._pairs = pairs[new._pairs.dtype]
        register_unsaved(self, "_cast_pairs", pairs.get(OTHER[new.dtype]))
        self._dtype, self._float16_objection = new.dtype, new._float16_objection

    def __setattr__(self, name: str, value: Any) -> None:
        if name in stored.NAMES:  # as torch.func.functional_call would, with no effect
            raise AttributeError(f"a PackedWeight holds its {name} in another form; change it with load_state_dict")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the buffers as they are, which is faster than going through the saved form."""
        memo[id(self)] = twin = self._blank()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        tensors = self._saved()
        header = tensors.pop("header").tolist()  # which then survives map_location="meta"
        tensors["codes"] = tensors["codes"].view(torch.uint8)  # pickle.loads cannot read FP8 tensors
        cast = self._cast_pairs is not None
        return {"header": header, "format": self.format, "tensors": tensors, "cast": cast, "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__init__(self)
        codes = state["tensors"]["codes"].view(weight_only_named("format", state["format"]).saved_dtype)
        header = torch.tensor(state["header"], device="cpu")
        self._take(stored.read(state["tensors"] | {"header": header, "codes": codes}, "")).train(state["training"])
        if state["cast"]:
            self.to(OTHER[self.dtype])
