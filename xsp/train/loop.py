"""The forward and backward loop over a model's blocks, with activation checkpointing and activation offloading.

Each block is differentiated separately with `vjp`. Under activation checkpointing (gradient checkpointing,
`train.recompute`), `_BlockRun` saves only a block's input, and runs the block again in backward.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, Protocol

from xsp.api.ops import Pullback, Tensor, Tensors
from xsp.api.transport import Pending
from xsp.comm.mesh import MeshShard
from xsp.layout.shard import Ints
from xsp.nn.flat_weights import FlatWeights
from xsp.nn.head_outputs import HeadOutputs
from xsp.nn.model import Block, BlockContext

LossFunction = Callable[[HeadOutputs], Tensor]
Collect = Callable[[Block], None]
"""A callback that runs as soon as a block's backward pass has written its weight gradients."""


class ParamProvider(Protocol):
    """The source of each block's weights. In training this is the `DistributedOptimizer`."""

    def unshard(self, block: Block, following: Block | None = None) -> AbstractContextManager[FlatWeights]:
        """Provide the block's weights for one forward or backward pass, and prefetch the weights of `following`.

        Between uses, the provider may free the weights' storage, as long as it refills the same tensors.
        """


@dataclass(frozen=True)
class ActivationPolicy:
    """What is kept for the backward pass. The first three fields are the `train` config keys of the same names."""

    recompute: str = "none"
    offload: bool = False
    mlp_tile: int = 0
    defers_weights: bool = False
    """Whether `backward` leaves the weight gradients to `backward_weights`, as in a zero-bubble schedule."""


class LossWeights(NamedTuple):
    """The factors in the step's loss on the objective's summed loss and on one document's load-balancing loss."""

    target: float = 1.0
    balance: float = 0.0


class MicrobatchRun:
    """The forward and backward pass of one micro-batch through the blocks of a virtual stage.

    Several runs can be in progress at once, and can finish in any order. The forward pass adds each router's token
    counts to `tokens_per_expert`. `frozen` is the model's `frozen_prefix`, where the backward pass stops. `ends_model`
    says whether the last of the `blocks` is the model's last.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        provider: ParamProvider,
        shard: MeshShard,
        policy: ActivationPolicy,
        loss_weights: LossWeights = LossWeights(),  # noqa: B008
        tokens_per_expert: dict[str, Ints] | None = None,
        frozen: Collection[Block] = (),
        loss_function: LossFunction | None = None,
        label: str = "",
        ends_model: bool = True,
    ) -> None:
        self._provider, self._tokens_per_expert = provider, {} if tokens_per_expert is None else tokens_per_expert
        self._recorder, self._ops, self._label = shard.mesh.recorder, shard.mesh.ops, label
        # The backward pass of the model's last block follows immediately, so recomputing it would save nothing.
        # It also computes its weight gradient in forward, so there is nothing to defer.
        last = ActivationPolicy(mlp_tile=policy.mlp_tile) if ends_model else policy
        self._runs = [
            _BlockRun(block, shard, last if block is blocks[-1] else policy, loss_weights, loss_function)
            for block in blocks
        ]
        self._unfinished: list[tuple[Block, list[Callable[[], None]]]] = []
        self._frozen = sum(block in frozen for block in blocks)

    def forward(self, x: Tensor | None = None, *, no_grad: bool = False) -> Tensor:
        """Return the last block's output. With `no_grad`, nothing is saved for backward."""
        self._frozen = len(self._runs) if no_grad else self._frozen
        for number, (run, following) in enumerate(zip_longest(self._runs, self._runs[1:])):
            self._recorder.enter_scope(f"{self._label}{run.block.name} (forward)")
            with self._provider.unshard(run.block, following.block if following else None) as weights:
                x = run.forward(weights, x) if number >= self._frozen else run.forward_no_grad(weights, x)
            self._tokens_per_expert |= {
                name: counts + self._tokens_per_expert.get(name, 0)
                for name, counts in run.memo.tokens_per_expert.items()
            }
        del self._runs[: self._frozen]
        return x

    def backward(self, grad: Tensor, collect: Collect) -> Tensor | None:
        """Backpropagate `grad`, and return the gradient of the input of the first block that has a backward pass."""
        if self._runs:
            self._runs[-1].prefetch_input()
        while self._runs:
            run = self._runs.pop()
            if self._runs:
                self._runs[-1].prefetch_input()
            self._recorder.enter_scope(f"{run.block.name} (backward)")
            with self._provider.unshard(run.block, self._runs[-1].block if self._runs else None) as weights:
                grad = run.backward(weights, grad)
            if run.deferred is None:
                collect(run.block)
            else:
                self._unfinished.append((run.block, run.deferred))
        return grad

    def backward_weights(self, collect: Collect) -> None:
        """Compute the weight gradients that `backward` has deferred. That needs no weights."""
        for block, writes in self._unfinished:
            self._recorder.enter_scope(f"{block.name} (weight gradients)")
            with self._ops.no_grad():
                while writes:
                    writes.pop(0)()
            collect(block)


class _BlockRun:
    """One block's part of a `MicrobatchRun`. Until backward, it holds either the autograd graph or only the input."""

    def __init__(
        self,
        block: Block,
        shard: MeshShard,
        policy: ActivationPolicy,
        loss_weights: LossWeights,
        loss_function: LossFunction | None,
    ) -> None:
        self.block, self._shard, self._policy, self._ops = block, shard, policy, shard.mesh.ops
        self.memo = BlockContext(
            keeps_attention=policy.recompute == "keep_attention",
            mlp_tile=policy.mlp_tile,
            balance=loss_weights.balance,
            loss_scale=loss_weights.target,
            loss_function=loss_function,
        )
        self._reload: Callable[[], Pending[Tensor]] | None = None
        self._input: Pending[Tensor | None] = Pending.ready(None)
        self._pullback: Pullback | None = None
        self.deferred: list[Callable[[], None]] | None = [] if policy.defers_weights else None

    def forward(self, weights: FlatWeights, x: Tensor | None) -> Tensor:
        if self._policy.recompute == "none":
            y, self._pullback = self._forward_with_grad(weights, x)
            return y
        if self._policy.offload and x is not None:
            self._reload = self._shard.mesh.backend.device.offload(x)
        else:
            self._input = Pending.ready(x)
        return self.forward_no_grad(weights, x)

    def forward_no_grad(self, weights: FlatWeights, x: Tensor | None) -> Tensor:
        with self._ops.no_grad():
            return self._run(weights, None, x)[0]

    def prefetch_input(self) -> None:
        """Start copying an offloaded input back to the device. This is called one block ahead of `backward`."""
        if self._reload:
            self._input, self._reload = self._reload(), None

    def backward(self, weights: FlatWeights, grad: Tensor) -> Tensor | None:
        _, *input_grads = (self._pullback or self._forward_with_grad(weights, self._input.wait())[1])([grad])
        return input_grads[0] if input_grads else None

    def _forward_with_grad(self, weights: FlatWeights, x: Tensor | None) -> tuple[Tensor, Pullback]:
        """Run the block under autograd, and return its output and pullback. An auxiliary loss gets the gradient 1."""
        inputs = [self._ops.empty([0], "float32"), *([] if x is None else [x])]
        (y, *aux_losses), pullback = self._ops.vjp(partial(self._run, weights), inputs)
        ones = [self._ops.zeros([], "float32") + 1.0 for _ in aux_losses]
        return y, lambda grads: pullback([*grads, *ones])

    def _run(self, weights: FlatWeights, anchor: Tensor | None, x: Tensor | None = None) -> Tensors:
        y, aux_loss = self.block(replace(weights, anchor=anchor, deferred=self.deferred), x, self._shard, self.memo)
        return [y] if aux_loss is None else [y, aux_loss]
