"""One call to tune, in the words of the command line and of CSV files."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ..._core.vocabulary import ACTIVATIONS
from ..._formats.weights import FORMATS
from ..names import DTYPES, HALVES, WEIGHTS, inputs_of, label_of, plain_weights

OPERATORS = ("gemm", "linear", "grouped", "padded", "wgrad", "experts")
WORDS: dict[str, Collection[str]] = {
    "operator": OPERATORS,
    "weights": WEIGHTS,
    "dtype": DTYPES,
    "out_dtype": (*HALVES, "f32"),
    "layout": ("nt", "nn", "tn", "tt"),
    "activation": ACTIVATIONS,
}
FLAGS = ("gated", "interleaved", "fast_accum")
USUAL = {"layout": "nt", "gated": True, "interleaved": False, "activation": "silu"}
MAX_SIZE = 2**31 - 1

# The operators that take each column which not all do.
TAKERS = {
    "groups": ("grouped", "padded", "wgrad", "experts"),
    "top_k": ("experts",),
    "activation": ("experts",),
    "gated": ("experts",),
    "interleaved": ("experts",),
    "layout": ("gemm", "grouped", "padded", "experts"),
    "out_dtype": ("gemm", "linear", "grouped", "padded", "wgrad"),
    "max_sms": ("gemm", "grouped", "padded", "wgrad"),
}


@dataclass(frozen=True)
class Shape:
    """For experts, m counts tokens, n is the inner size and k the hidden size. None stands for the default."""

    operator: str
    m: int
    n: int
    k: int
    weights: str
    dtype: str  # of x
    groups: int | None = None
    top_k: int | None = None
    activation: str | None = None
    gated: bool | None = None
    interleaved: bool | None = None
    layout: str | None = None
    out_dtype: str | None = None
    fast_accum: bool = True
    max_sms: int | None = None
    origin: str = field(default="", compare=False)  # where the user gave it

    def __str__(self) -> str:
        groups = f" in {self.groups} groups" if self.groups else ""
        return f"{self.operator} {self.m}x{self.n}x{self.k}{groups}, {self.dtype} x {self.weights}"

    def line(self) -> str:
        values = asdict(self)
        return ",".join("" if values[name] is None else str(values[name]).lower() for name in COLUMNS)


COLUMNS = [each.name for each in fields(Shape) if each.compare]
HEADER = ",".join(COLUMNS)


def _types(operator: str, weights: str | None, dtype: str | None) -> tuple[str, str]:
    layer = operator in ("linear", "experts")
    if weights is None:
        weights = "e4m3" if layer else plain_weights(dtype or ("bf16" if operator == "wgrad" else "e4m3"))
    weights = label_of(WEIGHTS[weights])
    if (operator == "linear" and weights in HALVES) or (operator == "wgrad" and weights not in HALVES):
        raise ValueError(f"{operator} takes no {weights} weights")
    inputs = HALVES if layer and WEIGHTS[weights].quantizes_inputs else inputs_of(WEIGHTS[weights])
    if dtype not in (None, *inputs):
        raise ValueError(f"dtype must be {' or '.join(inputs)} for {operator} with {weights} weights, not {dtype}")
    return weights, dtype or inputs[0]


def _checked(given: Mapping[str, Any], origin: str) -> Shape:
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        if name in WORDS and value not in WORDS[name]:
            listed = FORMATS if name == "weights" else WORDS[name]
            raise ValueError(f"{name} must be one of {', '.join(listed)}, not {value!r}")
        if name not in (*WORDS, *FLAGS) and not 1 <= value <= MAX_SIZE:
            raise ValueError(f"{name} must be from 1 to {MAX_SIZE}, not {value}")
    implied = "experts" if "top_k" in values else "grouped" if "groups" in values else "gemm"
    operator = values.setdefault("operator", implied)
    for name in ("m", "n", "k", *(each for each in ("groups", "top_k") if operator in TAKERS[each])):
        if name not in values:
            raise ValueError(f"{operator} needs {name}")
    for name, takers in TAKERS.items():
        if name in values and operator not in takers:
            raise ValueError(f"{operator} takes no {name}")
    if operator == "experts" and values["top_k"] > values["groups"]:
        raise ValueError(f"top_k is {values['top_k']}, but there are only {values['groups']} experts (groups)")
    values["weights"], values["dtype"] = _types(operator, values.get("weights"), values.get("dtype"))
    if operator == "linear" and not WEIGHTS[values["weights"]].quantizes_inputs:
        values["operator"] = "gemm"  # which is all that `linear` does with a PackedWeight
    for name, default in USUAL.items():  # so that equal calls are equal
        if values.get(name) == default:
            del values[name]
    if "layout" in values and values["weights"] not in HALVES:
        raise ValueError(f"layout must be nt for {values['weights']} weights, not {values['layout']}")
    if operator == "experts" and values.get("layout", "nn") != "nn":
        raise ValueError(f"layout must be nt or nn for experts, not {values['layout']}")
    if "interleaved" in values and "gated" in values:
        raise ValueError("only gated experts can be interleaved")
    return Shape(**values, origin=origin)


def shapes(given: Mapping[str, Any], rows: Iterable[int], origin: str) -> Iterator[Shape]:
    """The shape, at each of `rows` if it has no m of its own."""
    try:
        for m in rows if given.get("m") is None else [given["m"]]:
            yield _checked({**given, "m": m}, origin)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None
