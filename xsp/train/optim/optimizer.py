"""The distributed AdamW optimizer, which owns the weights of this rank's pipeline stage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from xsp.api.kernels import AdamStep
from xsp.api.ops import Tensor
from xsp.api.transport import Pending
from xsp.checkpoint.shards import WEIGHT, ShardWrite
from xsp.comm.mesh import Channel, Mesh
from xsp.layout.dims import SELF, GroupSpec
from xsp.nn.flat_weights import FlatWeights
from xsp.nn.model import Block, Model
from xsp.nn.parameter import ParamShard, Role, Weights
from xsp.train.optim.bucket import Bucket, on_host
from xsp.train.optim.flat_param import FlatParam
from xsp.train.optim.loading import Read
from xsp.train.optim.zero import ZeroConfig


class _FlatParamKey(NamedTuple):
    """The properties that parameters must have in common to be stored in one `FlatParam`."""

    users: tuple[Block, ...]
    stages: tuple[int, ...]
    group_spec: GroupSpec
    requires_grad: bool
    keep_fp32: bool
    is_buffer: bool


class DistributedOptimizer:
    """Provides each block's weights, reduces their gradients and updates them, one bucket at a time.

    One gradient reduction is in flight while backward computes the next bucket.
    """

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        dtype: str,
        read: Read,
        zero_config: ZeroConfig,
        moments: Sequence[Read] = (),
        *,
        offload: bool = False,
    ) -> None:
        """With `offload`, the master weights, the moments and the final gradients are kept in host memory."""
        self.dtype, self._ops, self._zero_stage = dtype, mesh.ops, zero_config.zero
        self._device = mesh.backend.device
        self._in_flight: Pending[None] = Pending.ready(None)
        self._all_reduces: list[Pending[None]] = []
        self._flat_params: dict[Block, list[FlatParam]] = defaultdict(list)
        self._buckets: dict[Block, list[Bucket]] = defaultdict(list)
        self._first_user: dict[Bucket, Block] = {}
        self.buffers: dict[str, FlatParam] = {}
        """The parameters with the role `BUFFER`, by name. ZeRO never shards them."""
        for key, param_shards in _group_params(model, mesh).items():
            sharded = zero_config.zero == 3 and not key.is_buffer
            shard_group, replicas = (
                zero_config.shard_and_replica_groups(key.group_spec, mesh.dims)
                if key.requires_grad or sharded
                else (SELF, SELF)
            )
            group = mesh.group(shard_group, Channel.WEIGHTS)
            flat_param = FlatParam(param_shards, mesh, "float32" if key.keep_fp32 else dtype, group, sharded=sharded)
            for block in key.users:
                self._flat_params[block].append(flat_param)
            if not key.requires_grad:
                flat_param.load(read)
                self.buffers |= {shard.name: flat_param for shard in param_shards if key.is_buffer}
                continue
            ties = mesh.dims.tied_embedding_group(key.stages) if len(key.stages) > 1 else SELF
            bucket = Bucket(
                flat_param,
                read,
                moments,
                mesh.group(replicas, Channel.WEIGHTS),
                mesh.group(ties, Channel.WEIGHTS),
                offload,
            )
            self._first_user[bucket] = key.users[0]
            for block in key.users:
                self._buckets[block].append(bucket)
        self._device.finish_offloading()

    @property
    def buckets(self) -> list[Bucket]:
        return list(self._first_user)

    @contextmanager
    def unshard(self, block: Block, following: Block | None = None) -> Iterator[FlatWeights]:
        """Provide the block's full weights, prefetch those of `following`, and reshard on exit."""
        slots = {name: slot for flat_param in self._flat_params[block] for name, slot in flat_param.unshard().items()}
        for flat_param in self._flat_params[following] if following else ():
            flat_param.prefetch()
        yield FlatWeights(self._ops, slots)
        for flat_param in self._flat_params[block]:
            flat_param.reshard()

    def masters(self, block: Block) -> Weights:
        """Return the float32 master weights of the block's trainable parameters."""
        return {name: x for bucket in self._buckets[block] for name, x in bucket.gathered(bucket.master).items()}

    def checkpoint_shards(self) -> list[ShardWrite]:
        """Return this rank's part of a checkpoint: the trained weights, the optimizer state and the buffers."""
        writes = [write for bucket in self.buckets for write in bucket.checkpoint_shards()]
        for name, flat_param in self.buffers.items():
            mesh, (shard,) = flat_param.mesh, (shard for shard in flat_param.param_shards if shard.name == name)
            if any(ranks[0] == mesh.rank for ranks in mesh.dims.groups(shard.grad_group)):
                values = partial(on_host, mesh.ops, [flat_param.views(flat_param.local_shard)[name]])
                writes.append(ShardWrite(WEIGHT, [shard], range(shard.size), values))
        return writes

    def sizes(self) -> dict[str, int]:
        """Return the bytes that the weights, the gradients and the optimizer state currently occupy."""
        unique = dict.fromkeys(flat_param for flat_params in self._flat_params.values() for flat_param in flat_params)
        return {
            "weights": sum(flat_param.size for flat_param in unique),
            "gradients": sum(bucket.gradient_size for bucket in self._first_user),
            "optimizer": sum(bucket.state_size for bucket in self._first_user),
        }

    def start_step(self, micro_batches: int) -> None:
        """Prepare for a step, and discard any gradients that a step without an update left behind."""
        for bucket in self.buckets:
            bucket.start_step(accumulates=micro_batches > 1 and not self._reduces_immediately(bucket))

    def accumulate_grads(self, block: Block, *, last: bool) -> None:
        """Start the gradient reductions that are due after the block's backward pass.

        In the step's `last` micro-batch, a bucket is reduced once backward has passed every block that uses it. A tied
        weight's two gradients are reduced separately if they can be sent in 16 bits. That is the same traffic as one
        float32 reduction, and the first overlaps with backward. Under ZeRO-2 and ZeRO-3, every contribution is reduced
        immediately, so no unsharded gradient is kept.
        """
        for bucket in self._buckets[block]:
            bucket.count_contribution()
            if last and self._first_user[bucket] is block:
                self._set_in_flight(self._start_final_reduction(bucket))
            elif self._reduces_immediately(bucket) or (last and bucket.reduces_in_16_bit):
                self._set_in_flight(bucket.start_reduce_scatter())

    def _reduces_immediately(self, bucket: Bucket) -> bool:
        return self._zero_stage >= 2 and bucket.flat_param.shard_group.size > 1

    def _start_final_reduction(self, bucket: Bucket) -> Pending[None]:
        """Start the bucket's last reduce-scatter, followed by the all-reduce over its replicas."""

        def finish(_: None) -> None:
            self._all_reduces.append(bucket.start_all_reduce(bucket.replicas))
            bucket.offload_gradient()

        return bucket.start_reduce_scatter().then(finish)

    def squared_norm(self) -> Tensor:
        """Finish all reductions, and return this rank's partial sum of the squared gradient norm.

        A weight that is tied across pipeline stages is all-reduced only here, when both stages have finished backward.
        """
        self._set_in_flight(Pending.ready(None))
        while self._all_reduces:
            self._all_reduces.pop().wait()
        for bucket in self.buckets:
            bucket.start_all_reduce(bucket.ties).wait()
        return sum((bucket.squared_norm() for bucket in self.buckets), self._ops.zeros([], "float32"))

    def update(self, step: AdamStep, scale: float) -> None:
        """Apply one AdamW step to every bucket, with the gradients multiplied by `scale`."""
        for bucket in self.buckets:
            bucket.update(step, scale)
        self._device.finish_offloading()

    def _set_in_flight(self, pending: Pending[None]) -> None:
        """Make `pending` the reduction in flight, and wait for the previous one."""
        earlier, self._in_flight = self._in_flight, pending
        earlier.wait()


def _group_params(model: Model, mesh: Mesh) -> dict[_FlatParamKey, list[ParamShard]]:
    """Group the parameter shards of this rank's stage into the contents of each `FlatParam`."""
    users: dict[str, list[Block]] = defaultdict(list)
    for block in model.stage(mesh.dims, mesh.index("pp")):
        for parameter in block.parameters:
            users[parameter.name].append(block)
    groups, stages = defaultdict(list), model.stages(mesh.dims)
    for name, blocks in users.items():
        parameter = model.parameters[name]
        shard = parameter.shard(mesh.dims, mesh.rank)
        is_buffer = parameter.role is Role.BUFFER
        key = _FlatParamKey(
            tuple(blocks), stages[name], shard.grad_group, parameter.requires_grad, parameter.keep_fp32, is_buffer
        )
        groups[key].append(shard)
    return groups
