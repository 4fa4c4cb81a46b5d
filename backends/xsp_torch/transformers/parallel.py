"""`sequence_parallel`, which prepares a transformers model, and the methods that a training step calls."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import xsp
from xsp.api.ops import Tensor
from xsp.comm.mesh import Channel, Mesh, MeshShard
from xsp.comm.replicated import sum_documents
from xsp.errors import InputError
from xsp.layout.dims import DP_SP
from xsp.layout.shard import IGNORE, Shard
from xsp.nn.loss import check_vocabulary, divisor
from xsp_torch.ops import TorchOps
from xsp_torch.transformers import attention, head, replicas
from xsp_torch.transformers.documents import Record, documents_of
from xsp_torch.transformers.grad_sum import GradientSum
from xsp_torch.transformers.probe import ModelTraits, probe_model
from xsp_torch.transformers.router_loss import router_loss
from xsp_torch.transformers.supported import language_model


def sequence_parallel(model: Any, mesh: Mesh) -> "SequenceParallel":
    """Make a causal language model split each batch across the sp ranks. Call it on all ranks, after PEFT and FSDP2.

    The model is moved to this rank's device and receives rank 0's weights and buffers. A model that does not support
    sequence parallelism raises `InputError`.
    """
    if not isinstance(mesh, Mesh):
        raise InputError(f"sequence_parallel: mesh must come from xsp.init(sp=...), not be a {type(mesh).__name__}.")
    if not isinstance(mesh.ops, TorchOps):
        raise InputError(f"transformers' models run on torch, not on {mesh.backend.name}. Set XSP_BACKEND=torch.")
    base, device = language_model(model), mesh.ops.device
    replicas.reshard(model)
    replicas.check_sharding(model, mesh)
    replicas.broadcast_weights(model, mesh, device)
    attention.register()
    before = base.config._attn_implementation
    base.set_attn_implementation(attention.NAME)
    try:
        traits = probe_model(model, base, device)
    except InputError:
        base.set_attn_implementation(before)
        raise
    replicas.reshard(model)
    return SequenceParallel(model, base, mesh, device, traits)


class SequenceParallel:
    """The result of `sequence_parallel`. Every rank must make the same calls in the same order."""

    def __init__(self, model: Any, base: Any, mesh: Mesh, device: Any, traits: ModelTraits) -> None:
        self.mesh, self.device, self._router_loss = mesh, device, traits.router_loss
        self.tiles_logits = traits.plain_logits and head.is_plain(base.get_output_embeddings())
        self._model, self._base, self._sum = model, base, GradientSum(model, mesh)
        self._probed_state = self._state()
        kinds = str([getattr(module, "rope_type", "") for module in base.modules()])
        self._rope_follows_length = "dynamic" in kinds or "longrope" in kinds

    def batch(self, data: Record | Iterable[Record]) -> MeshShard:
        """Return this rank's shard of a list of records, or of a tokenizer's or collator's rows. Padding is dropped."""
        shard, config = xsp.pack(documents_of(data)).shard(self.mesh), self._base.config.get_text_config()
        for field in ("input_ids", "targets"):
            check_vocabulary(shard, field, config.vocab_size, "batch")
        return shard

    def count_targets(self, batches: Iterable[MeshShard]) -> int:
        """Count the targets of these batches on all ranks. With gradient accumulation, this is `total_targets`."""
        if isinstance(batches, Shard):
            raise InputError("count_targets needs a list of batches. For one batch, write count_targets([batch]).")
        own = sum(int(np.count_nonzero(_checked(batch).targets != IGNORE)) for batch in batches)
        return int(self.mesh.gather_numbers([own]).sum())

    def loss(self, batch: MeshShard, *, total_targets: int | None = None) -> Tensor:
        """Return the mean cross-entropy over all ranks' targets, plus the model's load-balancing loss if it has one.

        Its backward computes this rank's partial gradients.
        """
        in_batch = self.count_targets([batch]) if total_targets is None or self._router_loss else 0
        total = divisor(_checked(batch), in_batch if total_targets is None else total_targets, "loss")
        if self.tiles_logits:
            output = self._scored(batch, lambda x, weight: xsp.cross_entropy(x, weight, batch, total_targets=total))
            own = output.logits.sum()
        else:
            output = self._forward(batch)
            own = head.log_probs_of(output.logits.squeeze(0)[: len(batch)], batch).sum() / -total
        if self._router_loss:
            weight, top_k = self._router_loss
            own = own + router_loss(output.router_logits, len(batch), top_k, self._total) * (weight * in_batch / total)
        return own - own.detach() + self._total(own.detach().clone())

    def log_probs(self, batch: MeshShard) -> Tensor:
        """Return the log-probability of each of this rank's targets, as `xsp.log_probs` does."""
        if self.tiles_logits:
            return self._scored(batch, lambda x, weight: xsp.log_probs(x, weight, batch)).logits.flatten()
        return head.log_probs_of(self.logits(batch), batch)

    def document_log_probs(self, batch: MeshShard) -> Tensor:
        """Return each document's summed log-probability, as `xsp.document_log_probs` does."""
        return sum_documents(self.log_probs(batch), batch)

    def logits(self, batch: MeshShard) -> Tensor:
        """Return the logits [tokens, vocabulary] of this rank's tokens, for a custom loss."""
        return self._forward(batch).logits.squeeze(0)[: len(batch)]

    def sum_gradients(self) -> None:
        """Sum the model's gradients over all ranks, in place. Call it once per step, after the last backward."""
        self._sum.run()

    def _total(self, x: Tensor) -> Tensor:
        return self.mesh.group(DP_SP, Channel.WEIGHTS).all_reduce(x).wait()

    def _scored(self, batch: MeshShard, score: Callable[[Tensor, Tensor], Tensor]) -> Any:
        with head.bypassed(self._base.get_output_embeddings(), lambda x, weight: score(x[: len(batch)], weight)):
            return self._forward(batch)

    def _forward(self, batch: MeshShard) -> Any:
        ids, positions = _checked(batch).input_ids, batch.positions
        if self._state() != self._probed_state:
            raise InputError(
                "The model's layers or its attention have changed since sequence_parallel. Call that again, "
                "after PEFT and anything else that changes the model."
            )
        # Append a padding token. Models cannot run on zero tokens, and a length-dependent RoPE must see the pack's
        # largest position on every rank.
        if self._rope_follows_length or not len(batch):
            ids, positions = np.append(ids, 0), np.append(positions, batch.pack_fields["positions"].max(initial=0))
        ids, positions = map(self.mesh.ops.from_numpy, (ids, positions))
        output = self._model(**attention.inputs(ids, positions, attention.across_ranks(batch)))
        self._sum.watch(output.logits)
        return output

    def _state(self) -> tuple[object, ...]:
        config = self._base.config.get_text_config()
        choices = config._attn_implementation, getattr(config, "output_router_logits", False)
        return *choices, self._base.get_output_embeddings(), len(list(self._base.parameters()))


def _checked(batch: MeshShard) -> MeshShard:
    if not isinstance(batch, Shard):
        raise InputError(f"The batch must come from parallel.batch(...), not be a {type(batch).__name__}.")
    return batch
