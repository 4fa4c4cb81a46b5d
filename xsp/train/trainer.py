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
from xsp.comm.mesh import Mesh, MeshShard
from xsp.config.schema import Config
from xsp.errors import InputError
from xsp.hub.weights.initial import InitialWeights, SliceReader
from xsp.hub.weights.reader import WeightReader
from xsp.layout.dims import ZERO_BUBBLE, ParallelDims
from xsp.layout.pack import Pack
from xsp.layout.shard import Ints, even_split
from xsp.nn.head_outputs import HeadOutputs
from xsp.nn.lora.factors import step_dropout_seed
from xsp.nn.model import Model
from xsp.nn.parameter import CheckpointSlice, Parameter, ParamShard
from xsp.objectives.registry import objective_of
from xsp.train.balance.balancer import Balancer, balance_groups
from xsp.train.loop import ActivationPolicy, LossFunction, LossWeights, MicrobatchRun
from xsp.train.moe_balance import balance_loss_weight, check_balance, expert_load, update_expert_bias
from xsp.train.optim.bucket import Bucket
from xsp.train.optim.optimizer import DistributedOptimizer
from xsp.train.optim.zero import ZeroConfig
from xsp.train.pipeline.runner import run_stage
from xsp.train.step_loss import StepLoss, with_default_fields
from xsp.train.teacher import Teacher, open_teacher
from xsp.train.weight_gather import gather_full_weights

SLOT = "slot"


class StepResult(NamedTuple):
    """The loss before the update and the gradient norm before clipping. Both are identical on all ranks."""

    loss: float
    grad_norm: float


class Evaluation(NamedTuple):
    """The sums of the loss and of the objective's metrics over all ranks, by name, and what to divide them by."""

    sums: dict[str, float]
    denominator: float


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
        self.mesh = mesh.including([*zero_config.groups(model, mesh.dims), *balance_groups(config, mesh.dims)])
        self.balancer = Balancer(model, config, mesh.dims, dtype, mesh.backend.device.hardware)
        self.objective, self._teacher = objective_of(config.objective), None
        if path := self.objective.teacher_path:
            self._teacher = Teacher(path, model.vocabulary, self.mesh, dtype, zero_config)
            self.mesh = self._teacher.mesh
        self.metrics: dict[str, float] = {}
        """The objective's metrics in the last step."""
        self._model, self._config, self._blocks = model, config, model.stage(mesh.dims, mesh.index("pp"))
        self._chunks = model.chunks(mesh.dims)
        self.optimizer_steps = saved.manifest.updates if saved else 0
        self.skipped_steps = saved.manifest.skipped if saved else 0
        """The number of steps that the run has counted against `train.skip_nonfinite`."""
        self._tokens_per_expert: dict[str, Ints] = {}
        moments = [partial(_read_saved, saved, kind) for kind in (EXP_AVG, EXP_AVG_SQ)] if saved else []
        self.optimizer = DistributedOptimizer(
            model, self.mesh, dtype, read, zero_config, moments, offload=config.optim.offload
        )

    def step(self, micro_batches: Sequence[Pack], total_targets: int, lr: float) -> StepResult:
        """Run one training step. A step with no targets, or with a non-finite loss or gradient, changes nothing."""
        if not total_targets:
            self._tokens_per_expert, self.metrics = {}, {}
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
        policy = ActivationPolicy(train.recompute, train.offload, train.mlp_tile, mesh.dims.pp_schedule == ZERO_BUBBLE)
        dropout_seed = step_dropout_seed(train.seed, self.optimizer_steps)
        mesh.recorder.enter_scope("the step's start")
        balance, self._tokens_per_expert = balance_loss_weight(self._config.moe, micro_batches, mesh), {}
        self.optimizer.start_step(len(micro_batches))
        loss = StepLoss(self.objective, micro_batches, total_targets, mesh)
        shards = self._with_teacher(
            [replace(shard, dropout_seed=dropout_seed) for shard in self._shards(micro_batches)]
        )
        weights = LossWeights(1 / loss.denominator, balance)
        start = partial(
            MicrobatchRun,
            policy=policy,
            loss_weights=weights,
            tokens_per_expert=self._tokens_per_expert,
            frozen=self._model.frozen_prefix,
            loss_function=loss,
        )
        run_stage(shards, self._chunks, start, self.optimizer, weights.target, self._model.width)
        mesh.recorder.enter_scope("the gradient's norm")
        partial_sums = ops.report(ops.concat([loss.sums, ops.reshape(self.optimizer.squared_norm(), [1])])).tolist()
        summed_loss, *sums, squared_norm = mesh.gather_numbers(partial_sums).sum(0).tolist()
        self.metrics = {name: x / loss.denominator for name, x in zip(self.objective.metrics, sums, strict=True)}
        return StepResult(summed_loss / loss.denominator, math.sqrt(squared_norm))

    def sizes(self) -> dict[str, int]:
        """Return the bytes of the weights, including a teacher's, of the gradients and of the optimizer state."""
        sizes = self.optimizer.sizes()
        return sizes | {"weights": sizes["weights"] + self.teacher_bytes}

    @property
    def teacher_bytes(self) -> int:
        return self._teacher.weights.sizes()["weights"] if self._teacher else 0

    def expert_load(self) -> float:
        """Return the last step's largest expert load over the mean on this stage, or 0. All ranks must call it."""
        return expert_load(self._tokens_per_expert, self.mesh)

    def evaluate(self, micro_batches: Sequence[Pack], total_targets: int) -> Evaluation:
        """Compute the objective without dropout and without gradients."""
        mesh, loss = self.mesh, StepLoss(self.objective, micro_batches, total_targets, self.mesh)
        self._forward(self._with_teacher(self._shards(micro_batches)), loss)
        mesh.recorder.enter_scope("the validation loss")
        sums = mesh.gather_numbers(mesh.ops.report(loss.sums).tolist()).sum(0).tolist()
        return Evaluation(
            dict(zip(("loss", *self.objective.metrics), sums, strict=True)), self.objective.denominator(loss.counts)
        )

    def log_probs(self, micro_batches: Sequence[Pack], slots: int) -> NDArray[np.float32]:
        """Return, on all ranks, the sum of the targets' log-probabilities in each slot. Dropout is off.

        The packs' field `SLOT` assigns each token to one of the `slots`.
        """
        mesh, ops = self.mesh, self.mesh.ops
        found: list[tuple[Ints, Tensor]] = []

        def collect(head: HeadOutputs) -> Tensor:
            log_probs_T = head.log_probs()
            if len(head.shard) and not mesh.index("tp"):
                found.append((head.field(SLOT), log_probs_T))
            return ops.zeros([], "float32")

        self._forward([pack.shard(mesh) for pack in micro_batches], collect)
        mesh.recorder.enter_scope("the log-probabilities")
        own = sum((np.bincount(index, ops.to_numpy(values), slots) for index, values in found), np.zeros(slots))
        totals = np.array(ops.to_numpy(mesh.world.all_reduce(ops.from_numpy(own.astype(np.float32))).wait()))
        mesh.gather_numbers([0])  # This tells the watchdog that no collective is still in flight.
        return totals

    def _shards(self, micro_batches: Sequence[Pack]) -> list[MeshShard]:
        """Shard the micro-batches, with a default for each optional field of the objective that they lack."""
        shards, dry = [pack.shard(self.mesh) for pack in micro_batches], not self.mesh.ops.holds_values
        return [with_default_fields(shard, self.objective, placeholders=dry) for shard in shards]

    def _with_teacher(self, shards: Sequence[MeshShard]) -> Sequence[MeshShard]:
        if self._teacher:
            self._teacher.run(shards, ActivationPolicy(mlp_tile=self._config.train.mlp_tile))
        return shards

    def _forward(self, shards: Sequence[MeshShard], loss_function: LossFunction) -> None:
        policy = ActivationPolicy(mlp_tile=self._config.train.mlp_tile)
        start = partial(MicrobatchRun, policy=policy, loss_function=loss_function)
        run_stage(shards, self._chunks, start, self.optimizer, None, self._model.width)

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
        return self._gathered(Bucket.final_gradient)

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
    check_teacher(config, model, dims)
    return ZeroConfig.of(config.parallel, dims)


def check_teacher(config: Config, model: Model, dims: ParallelDims) -> None:
    """Reject a teacher that cannot be split like the student `model`."""
    if path := objective_of(config.objective).teacher_path:
        open_teacher(path, model.vocabulary, dims)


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
