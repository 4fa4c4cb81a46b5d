"""A mixin that makes transformers' `Trainer` and TRL's `SFTTrainer` sequence-parallel."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

import xsp
from xsp.api.ops import Tensor
from xsp.comm.mesh import Mesh, MeshShard
from xsp.errors import InputError
from xsp.layout.dims import SP
from xsp_torch.transformers.documents import Record, documents_of
from xsp_torch.transformers.parallel import SequenceParallel, sequence_parallel

_TrainerBase = Any if TYPE_CHECKING else object
_CROSS_ENTROPY = ("Trainer.compute_loss", "SFTTrainer.compute_loss")


class SequenceParallelMixin(_TrainerBase):  # type: ignore[misc,valid-type]
    """List it before the trainer among a class's bases, and pass the result of `xsp.init` as `mesh`.

    Every rank loads its own batches as usual. The ranks of an sp group then run their batches together, one after the
    other. A step therefore has the same data and the same result as without the mixin.
    """

    def __init__(self, *args: Any, mesh: Mesh, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mesh, self.model_accepts_loss_kwargs, self.loss_is_scaled_for_ga = mesh, True, True
        self._shard: MeshShard | None = None
        if problems := [problem for problem, applies in self._obstacles().items() if applies]:
            raise InputError(f"SequenceParallelMixin cannot be used with {' or '.join(problems)}.")

    @cached_property
    def parallel(self) -> SequenceParallel:
        """The adapter. It is created at the first step or evaluation, after the trainer has prepared the model."""
        with self._with_router_loss():
            return sequence_parallel(self.model, self.mesh)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Record], int]:
        batches, _ = super().get_batch_samples(*args, **kwargs)
        own = sum(xsp.pack(documents_of(batch)).target_count for batch in batches)
        return batches, int(self.mesh.gather_numbers([own]).sum())

    def training_step(self, model: Any, inputs: Record, num_items_in_batch: int) -> Tensor:
        losses = []
        with self._with_router_loss():
            for shard in self._shards(inputs):
                self._shard = shard
                losses.append(super().training_step(model, inputs, num_items_in_batch))
        self._shard = None
        if self.accelerator.sync_gradients:
            self.parallel.sum_gradients()
        return sum(losses)

    def compute_loss(self, model: Any, inputs: Record, num_items_in_batch: int) -> Tensor:
        assert self._shard is not None
        return self.parallel.loss(self._shard, total_targets=num_items_in_batch)

    def prediction_step(self, model: Any, inputs: Record, *_: Any, **__: Any) -> tuple[Tensor, None, None]:
        shards = self._shards(inputs)
        total = self.parallel.count_targets(shards)
        with torch.no_grad(), self.compute_loss_context_manager(), self._with_router_loss():
            return sum(self.parallel.loss(shard, total_targets=total) for shard in shards), None, None

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("SequenceParallelMixin never has the full logits, so it has no predict. Use evaluate.")

    def _shards(self, inputs: Record) -> list[MeshShard]:
        """Return this rank's shard of the batch of each rank in its sp group."""
        own = [
            {name: each[name].tolist() for name in ("input_ids", "labels") if name in each}
            for each in documents_of(inputs)
        ]
        return [self.parallel.batch(json.loads(text)) for text in self.mesh.group(SP).gather_text(json.dumps(own))]

    @contextmanager
    def _with_router_loss(self) -> Iterator[None]:
        """Put `SFTTrainer`'s load-balancing settings in the model's config, but keep them out of a saved model."""
        config, wanted = self.model.config.get_text_config(), {}
        if hasattr(self, "aux_loss_enabled") and hasattr(config, "output_router_logits"):
            wanted = {"output_router_logits": self.aux_loss_enabled, "router_aux_loss_coef": self.router_aux_loss_coef}
        before = {name: getattr(config, name, None) for name in wanted}
        config.update(wanted)
        try:
            yield
        finally:
            config.update(before)

    def _obstacles(self) -> dict[str, bool]:
        args, state = self.args, self.accelerator.state
        losses = [
            vars(kind)["compute_loss"].__qualname__ for kind in type(self).__mro__ if "compute_loss" in vars(kind)
        ]
        other = [
            name for name in losses if name not in (*_CROSS_ENTROPY, SequenceParallelMixin.compute_loss.__qualname__)
        ]
        return {
            f"another loss than the cross-entropy ({', '.join(other)})": bool(other),
            "compute_loss_func": self.compute_loss_func is not None,
            "label_smoothing_factor": bool(args.label_smoothing_factor),
            "loss_type='dft'": getattr(args, "loss_type", "") == "dft",
            "compute_metrics, which needs the full logits": self.compute_metrics is not None,
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP1": self.is_fsdp_enabled and getattr(state.fsdp_plugin, "fsdp_version", 1) != 2,
            "parallelism_config": getattr(args, "parallelism_config", None) is not None,
            "model_init": self.model_init is not None,
            "DataParallel (start one process for each device)": args.n_gpu > 1,
            "another number of processes than the mesh has (on CPUs, set use_cpu=True)": args.world_size
            != self.mesh.dims.world,
        }
