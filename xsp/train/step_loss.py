"""The objective's side of a step: its counts over all ranks, and the sums of its loss and its metrics."""

from collections.abc import Sequence
from dataclasses import replace

from xsp.api.ops import Tensor
from xsp.comm.mesh import Mesh, MeshShard
from xsp.errors import XspError
from xsp.layout.pack import Pack
from xsp.nn.head_outputs import HeadOutputs
from xsp.objectives.base import LOSS_WEIGHTS, REFERENCE, Field, Objective, Scope, StepCounts
from xsp.objectives.sft import SFT


class StepLoss:
    """The loss function of one step's micro-batches. All ranks must create it together."""

    def __init__(self, objective: Objective, micro_batches: Sequence[Pack], total_targets: int, mesh: Mesh) -> None:
        self._objective, self._mesh, self.counts = objective, mesh, StepCounts(total_targets)
        if not objective.splits_documents:
            own = StepCounts.of(counted_here(micro_batches, mesh), objective.group_size)
            totals = mesh.gather_numbers(own).sum(0)
            self.counts = StepCounts(*(round(total) for total in totals))
        self.denominator = float(objective.denominator(self.counts)) or 1.0
        self.sums = mesh.ops.zeros([1 + len(objective.metrics)], "float32")
        """This rank's part of the step's summed loss, followed by that of each metric."""

    def __call__(self, head: HeadOutputs) -> Tensor:
        """Return the loss of one micro-batch, and add it to `sums` on the first of the ranks that have the same."""
        ops, names, terms = head.ops, self._objective.metrics, self._objective(head, self.counts)
        if set(terms.metrics) != set(names):
            raise XspError(f"The objective declares the metrics {list(names)}, but returns {list(terms.metrics)}.")
        sp_index, tp_index = (head.shard.mesh.index(axis) for axis in ("sp", "tp"))
        if not {Scope.RANK: 0, Scope.TOKENS: tp_index, Scope.DOCUMENTS: tp_index or sp_index}[terms.scope]:
            with ops.no_grad():
                values = (terms.loss, *(terms.metrics[name] for name in names))
                self.sums = self.sums + ops.concat([ops.reshape(value, [1]) for value in values])
        return terms.loss


def counted_here(micro_batches: Sequence[Pack], mesh: Mesh) -> list[Pack]:
    """Return the micro-batches that this rank adds to a count over all ranks, so that each counts once."""
    position, is_first = mesh.dims.position(mesh.rank), not (mesh.index("tp") or mesh.index("pp"))
    return [pack for pack in micro_batches if is_first and position % (pack.sp or mesh.dims.sp) == 0]


def with_default_fields(shard: MeshShard, objective: Objective, *, placeholders: bool = False) -> MeshShard:
    """Add the optional fields that a pack lacks. An empty pack, or one of `placeholders`, also gets the required ones.

    Weights of 1 are not added, because the loss is faster without any.
    """
    tokens, wanted = int(shard.cu_seqlens[-1]), {**objective.fields}
    wanted |= {REFERENCE: Field()} if objective.uses_reference else {}
    missing = {
        name: field.filled(tokens)
        for name, field in wanted.items()
        if name not in shard.pack_fields and not (name == LOSS_WEIGHTS and isinstance(objective, SFT))
        if field.default is not None or placeholders or not tokens
    }
    return replace(shard, pack_fields={**shard.pack_fields, **missing}) if missing else shard
