"""The trainer, which runs one rank's training steps: forward, backward, gradient clipping and the optimizer step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xsp.api.kernels import AdamStep
from xsp.api.ops import Tensor
from xsp.checkpoint.shards import EXP_AVG, EXP_AVG_SQ, WEIGHT, CheckpointReader
from xsp.comm.mesh import Mesh
from xsp.config.schema import Config
from xsp.errors import InputError
from xsp.hub.weights.initial import InitialWeights, SliceReader
from xsp.hub.weights.reader import WeightReader
from xsp.layout.dims import ParallelDims
from xsp.layout.pack import Pack
from xsp.layout.shard import Ints, even_split
from xsp.nn.lora.factors import step_dropout_seed
from xsp.nn.model import Model
from xsp.nn.parameter import CheckpointSlice, Parameter, ParamShard
from xsp.train.loop import ActivationPolicy, LossWeights, MicrobatchRun
from xsp.train.moe_balance import balance_loss_weight, check_balance, expert_load, update_expert_bias
from xsp.train.optim.bucket import Bucket
from xsp.train.optim.optimizer import DistributedOptimizer
from xsp.train.optim.zero import ZeroConfig
from xsp.train.pipeline.runner import run_stage
from xsp.train.weight_gather import gather_full_weights


class StepResult(NamedTuple):
    """The loss before the update and the gradient norm before clipping. Both are identical on all ranks."""

    loss: float
    grad_norm: float


class Trainer:
    """Trains this rank's part of a model.

    It resumes from the checkpoint `saved` if there is one. Otherwise it starts from the `pretrained` weights and the
    `adapter`, and initializes whichever of the two is missing at random.
    """

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        config: Config,
        dtype: str,
        pretrained: WeightReader | None,
        adapter: SliceReader | None = None,
        saved: CheckpointReader | None = None,
    ) -> None:
        initial = InitialWeights(model, pretrained, adapter, config.train.seed)

        def read(parameter: Parameter, source: CheckpointSlice) -> NDArray[Any]:
            if saved and parameter.is_checkpointed:
                return saved.read(WEIGHT, source.name, source.slices)
            return initial.read(parameter, source)

        zero_config = check_layout(model, config, mesh.dims)
        if saved:
            _check_frozen(model, saved)
        if pretrained and not saved:
            _check_ties(model, pretrained, mesh)
        self.mesh = mesh.including(zero_config.groups(model, mesh.dims))
        self._model, self._config, self._blocks = model, config, model.stage(mesh.dims, mesh.index("pp"))
        self.optimizer_steps = saved.manifest.updates if saved else 0
        self.skipped_steps = saved.manifest.skipped if saved else 0
        """The number of steps that the run has counted against `train.skip_nonfinite`."""
        self._tokens_per_expert: dict[str, Ints] = {}
        moments = [partial(_read_saved, saved, kind) for kind in (EXP_AVG, EXP_AVG_SQ)] if saved else []
        self.optimizer = DistributedOptimizer(model, self.mesh, dtype, read, zero_config, moments)

    def step(self, micro_batches: Sequence[Pack], total_targets: int, lr: float) -> StepResult:
        """Run one training step. A step with no targets, or with a non-finite loss or gradient, changes nothing."""
        if not total_targets:
            self._tokens_per_expert = {}
            return StepResult(0.0, 0.0)
        result = self.forward_backward(micro_batches, total_targets)
        self.update(result, lr)
        return result

    def update(self, result: StepResult, lr: float) -> None:
        """Clip the gradients from `forward_backward` and apply AdamW, unless `result` is not finite."""
        optim = self._config.optim
        if all(map(math.isfinite, result)):
            self.mesh.recorder.enter_scope("the update")
            self.optimizer_steps += 1
            scale = min(optim.clip / (result.grad_norm + 1e-6), 1.0) if optim.clip else 1.0
            self.optimizer.update(AdamStep(self.optimizer_steps, lr, optim.betas, optim.eps, optim.weight_decay), scale)
            update_expert_bias(self._config.moe.bias_rate, self._tokens_per_expert, self.optimizer.buffers, self.mesh)

    def forward_backward(self, micro_batches: Sequence[Pack], total_targets: int) -> StepResult:
        """Accumulate the step's gradients in the optimizer.

        All ranks must pass the same number of micro-batches, which may be empty.
        """
        mesh, ops, train = self.mesh, self.mesh.ops, self._config.train
        policy = ActivationPolicy(train.recompute, train.offload, train.mlp_tile)
        dropout_seed = step_dropout_seed(train.seed, self.optimizer_steps)
        mesh.recorder.enter_scope("the step's start")
        balance, self._tokens_per_expert = balance_loss_weight(self._config.moe, micro_batches, mesh), {}
        self.optimizer.start_step(len(micro_batches))
        shards = [replace(pack.shard(mesh), dropout_seed=dropout_seed) for pack in micro_batches]
        weights = LossWeights(1 / total_targets, balance)
        start = partial(
            MicrobatchRun,
            self._blocks,
            self.optimizer,
            policy=policy,
            loss_weights=weights,
            tokens_per_expert=self._tokens_per_expert,
            frozen=self._model.frozen_prefix,
        )
        loss = run_stage(shards, start, self.optimizer, weights.target, self._model.width)
        mesh.recorder.enter_scope("the gradient's norm")
        partial_sums = ops.report(
            ops.concat([ops.reshape(x, [1]) for x in (loss, self.optimizer.squared_norm())])
        ).tolist()
        summed_loss, squared_norm = mesh.gather_numbers(partial_sums).sum(0).tolist()
        return StepResult(summed_loss / total_targets, math.sqrt(squared_norm))

    def expert_load(self) -> float:
        """Return the last step's largest expert load over the mean on this stage, or 0. All ranks must call it."""
        return expert_load(self._tokens_per_expert, self.mesh)

    def evaluate(self, micro_batches: Sequence[Pack]) -> float:
        """Return the loss summed over the targets of all ranks, without dropout and without gradients."""
        mesh, policy = self.mesh, ActivationPolicy(mlp_tile=self._config.train.mlp_tile)
        start = partial(MicrobatchRun, self._blocks, self.optimizer, policy=policy)
        loss = run_stage([pack.shard(mesh) for pack in micro_batches], start, self.optimizer, None, self._model.width)
        mesh.recorder.enter_scope("the validation loss")
        return float(mesh.gather_numbers([float(mesh.ops.report(loss))]).sum())

    def export(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the full tensors of `Model.trained_shapes`, in the compute dtype or, for a LoRA adapter, in float32.

        Every rank must exhaust the iterator, but only rank 0 receives tensors.
        """
        model, seen = self._model, set[str]()
        stages, dtype = model.stages(self.mesh.dims), "float32" if model.adapted else self.optimizer.dtype
        for block in model.blocks:
            trained = (p for p in block.parameters if (p.requires_grad if model.adapted else p.is_checkpointed))
            new = [parameter for parameter in trained if parameter.name not in seen]
            seen.update(parameter.name for parameter in new)
            if block not in self._blocks:
                yield from gather_full_weights(new, {}, stages, self.mesh, dtype)
            elif model.adapted:
                yield from gather_full_weights(new, self.optimizer.masters(block), stages, self.mesh, dtype)
            else:
                with self.optimizer.unshard(block) as weights:
                    yield from gather_full_weights(new, weights, stages, self.mesh, dtype)

    def gradients(self) -> Iterator[tuple[ParamShard, Tensor]]:
        """Yield each trainable parameter shard with its reduced gradient, between `forward_backward` and `update`."""
        return self._gathered(lambda bucket: bucket.gradient)

    def masters(self) -> Iterator[tuple[ParamShard, Tensor]]:
        """Yield each trainable parameter shard with its float32 master weights, which also show very small updates."""
        return self._gathered(lambda bucket: bucket.master)

    def _gathered(self, local_tensor: Callable[[Bucket], Tensor]) -> Iterator[tuple[ParamShard, Tensor]]:
        """All-gather one bucket at a time. Every rank must exhaust the iterator."""
        for bucket in self.optimizer.buckets:
            full = bucket.gathered(local_tensor(bucket))
            yield from ((param_shard, full[param_shard.name]) for param_shard in bucket.flat_param.param_shards)


def check_layout(model: Model, config: Config, dims: ParallelDims) -> ZeroConfig:
    """Reject a layout or a setting with which this model cannot train, and return the ZeRO configuration."""
    model.check(dims)
    check_balance(config.moe, model)
    return ZeroConfig.of(config.parallel, dims)


def _read_saved(saved: CheckpointReader, kind: str, parameter: Parameter, source: CheckpointSlice) -> NDArray[Any]:
    return saved.read(kind, source.name, source.slices)


def _check_frozen(model: Model, saved: CheckpointReader) -> None:
    """Reject a checkpoint that has trained a weight that is now frozen, which would return to its initial values."""
    for parameter in model.parameters.values():
        if not parameter.is_checkpointed and saved.has(name := parameter.unsharded.checkpoint_slices[0].name):
            raise InputError(
                f"{saved.folder} has trained {name}, which this job freezes, so that training would be lost. Convert "
                "the checkpoint with xsp export, and start a new run from the result."
            )


def _check_ties(model: Model, pretrained: WeightReader, mesh: Mesh) -> None:
    """Reject a checkpoint whose tied weights differ. Each rank compares a part of the rows."""
    for copy, name in model.tied.items():
        (rows,) = even_split(model.shapes[name][0], mesh.dims.world)[mesh.rank]
        slices = (slice(rows.start, rows.stop),)
        if copy in pretrained.shapes and not np.array_equal(
            pretrained.read(copy, slices), pretrained.read(name, slices)
        ):
            raise InputError(
                f"The config ties {copy} to {name}, but the checkpoint holds different values for them. "
                "Set model.overrides.tie_word_embeddings=false to train both."
            )
