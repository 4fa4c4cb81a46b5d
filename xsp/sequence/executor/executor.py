"""The loop that runs one rank's steps of an attention plan (Ulysses, ring attention or all-gather KV).

Each step fetches slices of Q, K and V, calls the attention kernel and sends the results back. A step is a chunk of
heads or, in ring attention, a block of keys, whose partial outputs are merged by their log-sum-exp.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from xsp.api.kernels import Kernels
from xsp.api.ops import Ops, Tensor
from xsp.comm.mesh import Mesh
from xsp.layout.shard import TokenRanges
from xsp.sequence.executor.exchange import Exchange, FieldShape, Parts, Routes, float32_copy
from xsp.sequence.executor.local import LocalExchange
from xsp.sequence.executor.sinks import sinks_gradient, with_sinks
from xsp.sequence.planner.copies import subview
from xsp.sequence.planner.cost import HeadShape
from xsp.sequence.planner.mask import Mask
from xsp.sequence.planner.plan import Plan
from xsp.sequence.planner.route import Part
from xsp.sequence.planner.slices import TokenHeadSlice, within
from xsp.sequence.planner.steps import KernelCall, Regions, steps_of

AnyExchange = Exchange | LocalExchange
_KV_FIELDS = ("k", "v")


class PlanExecutor:
    """Runs a plan on this rank. It is built once per pack, and shared by all layers with the same head shape.

    The tensors that it moves, called fields, are q, k, v, out and dout. A gradient is sent back under the name of its
    input.
    """

    def __init__(self, mesh: Mesh, sp_ranges: TokenRanges, mask: Mask, shape: HeadShape, plan: Plan) -> None:
        self._ops, self._kernels, self._rank = mesh.ops, mesh.kernels, mesh.index("sp")
        self._routes = Routes(mesh, sp_ranges, plan.ring)
        self._all_steps = steps_of(plan, mask, sp_ranges)
        self._steps = self._all_steps[self._rank]
        self._segments = {call: mask.segments(call.queries, call.keys) for step in self._steps for call in step.calls}
        self._fields = {
            "q": FieldShape(shape.heads, shape.dim),
            "k": FieldShape(shape.kv_heads, shape.dim),
            "v": FieldShape(shape.kv_heads, shape.value_dim),
            **dict.fromkeys(("out", "dout"), FieldShape(shape.heads, shape.value_dim)),
        }
        self._local_fields: tuple[str, ...] = ("q", "out", "dout") if plan.ulysses_degree == 1 else ()
        if plan.ulysses_degree == 1 and all(tile.keys == tile.queries for tiles in plan.tiles for tile in tiles):
            self._local_fields += _KV_FIELDS
        kept = ("q", "out", *(_KV_FIELDS if plan.keeps_keys else ()))
        self._kept = [name for name in kept if name not in self._local_fields]
        self.local_names = [name for name in ("q", "k", "v", "out") if name not in self._kept]
        """The fields that backward reads from this rank's own tokens. For the other fields, forward saves parts."""
        self._inputs, self._outputs = self._exchanges(("q", "k", "v"), "opened"), self._exchanges(("out",), "closed")

    @cached_property
    def backward_exchanges(self) -> tuple[list[AnyExchange], list[AnyExchange]]:
        """The exchanges that fetch the inputs of backward, and the exchanges that return its gradients."""
        return self._exchanges(("dout", *self.local_names), "opened"), self._exchanges(("q", "k", "v"), "closed")

    def prepare(self) -> None:
        """Compute now the routes that forward and backward would compute on first use. This makes no framework call."""
        for exchange in (*self._outputs, *self.backward_exchanges[1]):
            if isinstance(exchange, Exchange):
                _ = exchange.accumulations

    def forward(self, local: Mapping[str, Tensor], scale: float) -> tuple[Tensor, Parts]:
        """Return this rank's output, and the parts to save for `backward`. `local` may also have float32 sinks."""
        ops, kernels, dtype = self._ops, self._kernels, self._ops.dtype(local["q"])
        (outputs,) = (exchange.collector(dtype) for exchange in self._outputs)
        live: Parts = {}
        for number, closed in enumerate(self._fetching(self._inputs, local, live)):
            for call in self._steps[number].calls:
                q, k, v = (_rows(ops, live, name, call) for name in ("q", "k", "v"))
                _merge(kernels, live, call, *kernels.attention_forward(q, k, v, self._segments[call], scale))
            for region in closed.queries if "sinks" in local else ():
                keys, sinks_H = (("out", region), ("lse", region)), ops.narrow(local["sinks"], 0, region.columns)
                live |= zip(keys, with_sinks(ops, live[keys[0]], live[keys[1]], sinks_H), strict=True)
            if "out" in self._kept:
                live |= {part: ops.cast(live[part], dtype) for part in _parts(("out",), closed)}
            outputs.send(number, live)
            for part in _parts(self.local_names, closed):
                del live[part]
        return outputs.finish()["out"], live

    def backward(self, local: Mapping[str, Tensor], kept: Parts, scale: float) -> list[Tensor]:
        """Return the gradients of q, k, v and any sinks. `local` has dout and the fields in `local_names`."""
        ops, live, (inputs, outputs) = self._ops, dict(kept), self.backward_exchanges
        collectors = [exchange.collector(ops.dtype(local["dout"])) for exchange in outputs]
        grads: Parts = {}
        dsinks = [ops.zeros(local["sinks"].shape, "float32")] if "sinks" in local else []
        for number, closed in enumerate(self._fetching(inputs, local, live)):
            for call in self._steps[number].calls:
                dout, q, k, v, out, lse = (
                    _rows(ops, live, name, call) for name in ("dout", "q", "k", "v", "out", "lse")
                )
                call_grads = self._kernels.attention_backward(dout, q, k, v, out, lse, self._segments[call], scale)
                for name, grad in zip(("q", "k", "v"), call_grads, strict=True):
                    _add(ops, grads, name, call, grad)
            for region in closed.queries if dsinks else ():
                dout, out, lse = (live[name, region] for name in ("dout", "out", "lse"))
                sinks_H, dsinks_H = (ops.narrow(x, 0, region.columns) for x in (local["sinks"], *dsinks))
                ops.add_into(dsinks_H, sinks_gradient(ops, dout, out, lse, sinks_H))
            for collector in collectors:
                collector.send(number, grads)
            for part in _parts(tuple(self._fields), closed):
                del live[part]
                grads.pop(part, None)
        totals = {name: total for collector in collectors for name, total in collector.finish().items()}
        return [*(totals[name] for name in ("q", "k", "v")), *dsinks]

    def _fetching(
        self, exchanges: Sequence[AnyExchange], local: Mapping[str, Tensor], live: Parts
    ) -> Iterator[Regions]:
        """For each step, add the parts that it needs to `live`, and yield the regions that can be freed after it."""
        sources = [exchange.fetch(local) for exchange in exchanges]
        for step in self._steps:
            for source in sources:
                live |= next(source)
            yield step.closed

    def _exchanges(self, names: Sequence[str], when: str) -> list[AnyExchange]:
        """Return up to two exchanges: one for the fields that stay on this rank, and one for those that are sent."""

        def wanted(names: Sequence[str], rank: int) -> list[list[Part]]:
            return [_parts(names, getattr(step, when)) for step in self._all_steps[rank]]

        exchanges: list[AnyExchange] = []
        if local_fields := {name: self._fields[name] for name in names if name in self._local_fields}:
            token_ranges = self._routes.sp_ranges[self._rank]
            exchanges.append(
                LocalExchange(self._ops, token_ranges, local_fields, wanted(list(local_fields), self._rank))
            )
        if sent_fields := {name: self._fields[name] for name in names if name not in self._local_fields}:
            ranks = [wanted(list(sent_fields), rank) for rank in range(len(self._all_steps))]
            exchanges.append(Exchange(self._routes, sent_fields, list(zip(*ranks, strict=True)), self._kept))
        return exchanges


def _parts(names: Sequence[str], regions: Regions) -> list[Part]:
    return [(name, region) for name in names for region in (regions.keys if name in _KV_FIELDS else regions.queries)]


def _locate(name: str, call: KernelCall) -> tuple[TokenHeadSlice, range]:
    """Return the region of a field that a kernel call reads, and the call's rows within that region."""
    region, tokens = (call.key_region, call.keys) if name in _KV_FIELDS else (call.query_region, call.queries)
    return region, within(tokens, region.tokens)


def _rows(ops: Ops, live: Parts, name: str, call: KernelCall) -> Tensor:
    region, rows = _locate(name, call)
    return subview(ops, live[name, region], rows)


def _accumulator(ops: Ops, totals: Parts, name: str, call: KernelCall) -> Tensor:
    """Return a call's rows of an accumulator for an in-place update, converting the accumulator to float32 first."""
    total = totals[part := (name, _locate(name, call)[0])]
    totals[part] = ops.contiguous(total) if ops.dtype(total) == "float32" else float32_copy(ops, total)
    return _rows(ops, totals, name, call)


def _merge(kernels: Kernels, live: Parts, call: KernelCall, out_THE: Tensor, lse_TH: Tensor) -> None:
    """Merge the attention output for one more block of keys into the output of the call's queries."""
    if ("out", call.query_region) in live:
        total_THE, total_lse_TH = (_accumulator(kernels.ops, live, name, call) for name in ("out", "lse"))
        kernels.merge_attention(total_THE, total_lse_TH, out_THE, lse_TH)
    else:
        live["out", call.query_region], live["lse", call.query_region] = out_THE, lse_TH


def _add(ops: Ops, grads: Parts, name: str, call: KernelCall, grad: Tensor) -> None:
    """Add a call's gradient to the gradient of its region."""
    region, rows = _locate(name, call)
    if (name, region) in grads:
        ops.add_into(_accumulator(ops, grads, name, call), grad)
    elif len(rows) < len(region.tokens):
        grads[name, region] = ops.zeros([len(region.tokens), *grad.shape[1:]], ops.dtype(grad))
        ops.copy_into(_rows(ops, grads, name, call), grad)
    else:
        grads[name, region] = grad
