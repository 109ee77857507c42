"""Hopper's persistent GEMM: templates/wgmma. With the split-K schedule, each split of K is a block of one cluster."""

from collections.abc import Sequence

from .._core.device import MAX_CLUSTER, Device
from .._core.plan import Launch
from .._core.product import Product
from .._core.query import Query
from .._core.view import View, ceil_div
from .._core.vocabulary import FP8
from . import hidden_gradient, params, wgmma_cost, wgmma_rules
from .gemm import NOT_PERSISTENT, Choice, GemmInstance, HopperTraits
from .tensor_maps import SPAN_BYTES, SUBTILE, float_output_map, operand_map, output_map


def _indexed_rows(product: Product) -> params.Struct:
    """The fields of a kernel that gathers its rows of x, or scatters those of its result."""
    fields: params.Struct = {}
    if gather := product.gather:
        weights = gather.weights and gather.weights.address
        source = product.w if gather.of_w else product.x
        source = source.permuted(0, 2, 1) if product.groups == "k_grouped" else source
        fields["gather"] = {"x": params.operand(source), "tokens": gather.tokens.address, "weights": weights}
    if scatter := product.scatter:
        fields["scatter"] = {
            "tokens": scatter.tokens.address,
            "weights": scatter.weights and scatter.weights.address,
            "positions": scatter.positions.address,
            "valid": params.counts(scatter.valid_tokens),
        }
    return fields


def _kept_maps(product: Product, kept: View) -> dict[str, params.Struct]:
    """TMA cannot store every second column, so the kernel interleaves gate and up itself."""
    gate = up = kept
    if product.gating.up and product.gating.row_step == 1:
        gate, up = kept.sliced(2, 0, product.n), kept.sliced(2, product.gating.up_row, product.n)
    return {"kept": output_map(gate, SUBTILE), "kept_up": output_map(up, SUBTILE)}


def _epilogue_fields(product: Product, device: Device) -> params.Struct:
    if quantized := product.quantized:
        scales = {"scales": quantized.scales.address, "scale_row_stride": quantized.scales.strides[0]}
        kept = product.kept and params.output(product.kept)
        return {"quantized": {**scales, "min_amax": quantized.min_amax, "kept": kept}}
    if rows := product.hidden_rows:
        hidden = product.out.reshaped(product.out.shape[1:], product.out.strides[1:])
        matrices = hidden_gradient.Matrices(rows.preactivation, hidden, rows.d_preactivation, hidden)
        formula = (rows.activation, rows.preactivation.shape[1] != product.n, rows.interleaved)
        return {
            "hidden_gradient": hidden_gradient.fields(device, matrices, rows.weights, None, rows.d_weights, *formula)
        }
    return {}


class Wgmma(GemmInstance, family="wgmma"):
    activation: str
    gated: bool
    gather: bool
    epilogue: str
    dynamic: bool
    scatters: bool
    cluster: Sequence[int]
    min_blocks: int
    resident: int  # blocks that it launches for each SM
    store_rows: int
    stores_floats: bool  # TMA can store, or add to, a float32 result
    shares_scales: bool  # see templates/wgmma/shared_scales.cuh
    schedule: str  # cooperative, pingpong or split_k
    swap: bool  # w takes the instruction's 64-row side
    promote: bool  # FP8 products are added up in float32
    stages: int
    consumers: int  # warp groups that multiply
    row_step: int
    x_box: int  # rows in one TMA load
    w_box: int

    hopper_limits = wgmma_cost.HOPPER_LIMITS

    def suits(self, *, clips: bool) -> bool:
        """Any other instance can do without clipped maps, by storing its result without TMA."""
        loads_clipped = self.groups == "k_grouped" and not self.blockwise
        return clips or not (loads_clipped or self.activation != "none")

    @property
    def gathers_w(self) -> bool:
        return self.gather and self.groups == "k_grouped" and self.swap

    def objection(self, query: Query, device: Device) -> str | None:
        if not self.suits(clips=device.clips):
            return "it needs clipped tensor maps, which the driver refuses"
        if self.activation != "none" and not query.tma_store:
            return "it activates only results that TMA can store"
        if query.shared_scales not in (None, self.shares_scales):
            return "only the widest tile of an FP8 weight gradient is fast on shared scales, and it is slow on others"
        if self.splits_across_blocks:
            return NOT_PERSISTENT if query.limits_sms(device) else None
        if not query.resident_clusters(device, self.cluster[0] * self.cluster[1]):
            return "its cluster needs more SMs than it may use"
        return None

    @property
    def is_accurate(self) -> bool:
        return self.promote or self.dtype not in FP8

    @property
    def adds_in_order(self) -> bool:
        return not self.splits_across_blocks

    @property
    def row_granularity(self) -> int:
        return self.row_step

    @property
    def split_options(self) -> Sequence[int]:
        return range(1, MAX_CLUSTER + 1) if self.splits_across_blocks else (1,)

    @property
    def splits_across_blocks(self) -> bool:
        return self.schedule == "split_k"

    def _operand_maps(self, product: Product, query: Query) -> tuple[dict[str, params.Struct], params.Struct]:
        """The tensor maps, and the heights of the boxes that lie across an operand's end."""
        maps, edges, clipped = {}, {}, product.groups == "k_grouped" and not product.blocked
        w_row_bytes = int(self.tile_k * query.w_bytes)
        for name, view, k_major, box_rows, row_bytes in (
            (
                "x",
                None if self.gather and not self.gathers_w else product.x,
                self.layout[0] == "n",
                self.x_box,
                SPAN_BYTES,
            ),
            ("w", None if self.gathers_w else product.w, self.layout[1] == "t", self.w_box, w_row_bytes),
            ("up", product.gating.up, self.layout[1] == "t", self.w_box, w_row_bytes),
        ):
            if view and product.k:
                maps[name] = operand_map(view, k_major, clipped, box_rows, row_bytes)
                if k_major and not self.gated and (edge_rows := view.shape[1] % box_rows):
                    maps[f"{name}_edge"] = operand_map(view, k_major, clipped, edge_rows, row_bytes)
                    edges[f"{name}_edge_rows"] = edge_rows
        return maps, edges

    def _result_maps(self, product: Product, device: Device) -> dict[str, params.Struct]:
        """There are none if threads must store the result."""
        if self.stores_floats and product.tma_store_floats:
            return {"out": float_output_map(product.out)}
        if not (product.tma_store and device.clips) or self.splits_across_blocks or self.epilogue != "store":
            return {}
        maps = {"out": output_map(product.out, SUBTILE, self.store_rows)}
        if self.result_cols % SUBTILE:
            maps["out_tail"] = output_map(product.out, self.result_cols % SUBTILE)
        return maps

    def wants_counter(self, query: Query, device: Device) -> bool:
        return self.dynamic and wgmma_rules.draws_units(self, query, device)

    def launch(self, product: Product, query: Query, choice: Choice, device: Device) -> Launch:
        split_k = self.splits_across_blocks
        maps, edges = self._operand_maps(product, query)
        maps |= self._result_maps(product, device)
        keep = "nothing"
        if product.kept and not product.quantized:
            maps |= _kept_maps(product, product.kept)
            keep = "halves" if product.gating.row_step == 1 else "interleaved"

        strip_rows = self.tile[0] * self.cluster[0]
        for name in maps.keys() & {"w", "w_edge"}:
            maps[name]["l2_promotion"] = wgmma_rules.w_promotion(query, strip_rows)
        units = query.most_strips(strip_rows) * ceil_div(product.n, self.result_cols * self.cluster[1])
        cluster = choice.splits if split_k else self.cluster[0] * self.cluster[1]
        resident = 1 if query.limits_sms(device) else self.resident  # more blocks could spread over more SMs
        clusters = units if split_k else min(units, resident * query.resident_clusters(device, cluster))
        early = wgmma_rules.starts_early(query, choice, device)
        return Launch(
            self,
            grid=(wgmma_rules.clusters_to_start(query, units, clusters) * cluster, 1, 1),
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            cluster=cluster,
            dependent=product.follows and early,
            maps=maps,
            params={
                **params.product_fields(product),
                **wgmma_rules.bands(query, choice, strip_rows),
                "drawn_units": product.drawn_units and product.drawn_units.address,
                "splits": choice.splits,
                "tma_store": "out" in maps,
                "early_weights": product.early_weights,
                "clamp": params.clamp(product.activation),
                "keep": device.manifest.enumerator("Keep", keep),
                "gating": params.gating(product.gating),
                "prefetch": product.prefetch and params.prefetch(product.prefetch, params.PREFETCH_BYTES, device.sms),
                **wgmma_rules.eviction(query, strip_rows),
                **edges,
                **_indexed_rows(product),
                **_epilogue_fields(product, device),
            },
        )

    def hopper_traits(self) -> HopperTraits:
        pingpong = self.schedule == "pingpong"
        take_turns = self.consumers == 2 and not pingpong  # so that one promotes while the other multiplies
        return HopperTraits(
            resident_warps=self.resident,
            ahead=self.resident * (self.stages - 1),
            consumers=self.consumers,
            swapped=self.swap,
            pingpong=pingpong,
            serial=not pingpong and self.resident == 1,
            last_store=0 if self.splits_across_blocks else 1 if take_turns else 2,
            promoting=self.promote * (1 if take_turns else 3),
            turns=self.promote * self.tile[self.swap] / (128 if take_turns else 64),
        )
