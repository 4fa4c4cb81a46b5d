"""The `Model` class, a sequence of blocks from token ids to a loss, and the context that each block receives."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from typing import Any

from xsp.api.ops import Tensor
from xsp.comm.mesh import MeshShard
from xsp.errors import raise_problems
from xsp.layout.dims import ParallelDims, divisors
from xsp.layout.shard import Ints
from xsp.nn.parameter import Layer, Parameter, ParamShard, Role, Weights
from xsp.nn.stages import layer_counts

_EMBEDDING_FLOPS = 8
"""The FLOPs that count for one element of an embedding. A lookup has none, but it is not free."""


class BlockContext(dict[str, Any]):
    """The state of one block for one micro-batch.

    As a dict, it stores what activation checkpointing must reuse from the first forward pass, such as MoE routing. Its
    attributes pass the loop's options to the layers, and the layers' results back to the loop.
    """

    def __init__(
        self,
        *,
        keeps_attention: bool = False,
        mlp_tile: int = 0,
        balance: float = 0.0,
        loss_scale: float = 1.0,
        loss_function: Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.keeps_attention, self.mlp_tile = keeps_attention, mlp_tile
        self.balance = balance
        """The weight of one document's MoE load-balancing loss."""
        self.loss_scale = loss_scale
        """The gradient that backward will pass for the summed loss. The LM head already needs it in forward."""
        self.loss_function = loss_function
        """Maps the last block's `HeadOutputs` to the summed loss. The default is the cross-entropy."""
        self.losses: list[Tensor] = []
        """Auxiliary losses. A layer appends scalars here, and its block adds them to the loss."""
        self.tokens_per_expert: dict[str, Ints] = {}
        """The number of tokens per expert, keyed by the name of the router's expert bias, or else by its own name."""

    def pop_aux_loss(self) -> Tensor | None:
        """Return the sum of the auxiliary losses that the block's layers added to `losses`, and clear the list."""
        losses, self.losses = self.losses, []
        return sum(losses[1:], losses[0]) if losses else None


Memo = BlockContext
"""The released name of `BlockContext`."""


class Block(Layer, ABC):
    """A pure function of its weights and input: the embedding, a decoder layer or the LM head.

    The training loop decides when the weights are unsharded, and whether the block is recomputed in backward.
    """

    name: str

    @abstractmethod
    def __call__(
        self, weights: Weights, x: Tensor, shard: MeshShard, memo: BlockContext
    ) -> tuple[Tensor, Tensor | None]:
        """Return the input of the next block, and an auxiliary loss or None.

        The first block of a model receives None as `x`. The last block returns the summed loss of this rank's targets.
        """

    def weight_flops(self, backward: bool) -> int:
        """Return the FLOPs per token of the weight matrices.

        Each matrix takes part in the forward pass, in the gradient of its input and, if it is trainable, in its own
        gradient.
        """
        top_k, total = next((shape.top_k for layer in self.layers() if (shape := layer.routing_shape())), 0), 0
        for matrix in (p for p in self.parameters if len(p.shape) > 1 + bool(p.experts)):
            used = (top_k if matrix.experts else matrix.shape[0]) * math.prod(matrix.shape[1:])
            total += 2 * used * (1 + backward + matrix.requires_grad)
        return total

    def flops_per_token(self, length: int) -> float:
        """Return the approximate FLOPs of forward and backward for a token in a document of `length` tokens."""
        own = [layer.flops() for layer in self.layers()]
        attention = sum(each.per_token + each.per_pair * min(length / 2, each.window or length) for each in own)
        return self.weight_flops(True) + 3 * attention


@dataclass(frozen=True)
class Model:
    """The declaration of a model. Building it needs no framework, no memory for weights and no parallel layout."""

    embedding: Block
    layers: Sequence[Block]
    head: Block
    vocabulary: int
    is_ignored: Callable[[str], bool]
    """Whether a checkpoint may contain a tensor of this name that the model does not load."""
    tied: Mapping[str, str] = field(default_factory=dict)
    """Maps the name of a tied weight, such as the LM head's, to the parameter that it is tied to."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps other prefixes that a checkpoint's tensor names may have to the model's own prefixes."""
    is_passthrough: Callable[[str], bool] = lambda name: False
    """Whether an export copies this untrained tensor from the base checkpoint, as it does a vision tower's."""
    adapted: tuple[str, ...] = ()
    """The names of the linear layers that have a LoRA adapter."""
    tokenizer: Callable[[Any], Any] | None = None
    """Loads the family's own tokenizer from an `xsp.hub.source.ModelSource`. By default tokenizer.json is used."""
    export_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config
    """Receives the config.json of an export, and returns the one to write."""
    remote_code: bool = False
    """Whether transformers needs `trust_remote_code`. An export then keeps `auto_map` and the files that it names."""
    text_only_prefixes: Mapping[str, str] = field(default_factory=dict)
    """Maps module prefixes in transformers' multimodal class to those in its text-only class, for PEFT adapters."""
    also_trained: tuple[str, ...] = ()
    """The names of the modules that are trained in full beside the LoRA adapters."""
    module_prefixes: Mapping[str, str] = field(default_factory=dict)
    """Maps prefixes of the checkpoint's names to those in transformers' class, where transformers renames them."""
    new: tuple[str, ...] = ()
    """The tensors that a checkpoint may lack, such as a score head. They then get their initial values."""
    tied_by_default: bool = False
    """Whether a config without `tie_word_embeddings` ties the LM head to the embedding."""
    seq_len: int = 4096
    """The length of a document for which the pipeline's stages are balanced."""

    def module_name(self, name: str) -> str:
        """Return the name that a tensor or module of the checkpoint has in transformers' class."""
        return replace_prefix(f"{name}.", self.module_prefixes)[:-1]

    def text_only_name(self, name: str) -> str:
        """Return a name as in transformers' text-only class. Every spelling of a name has the same result."""
        return replace_prefix(self.module_name(name), self.text_only_prefixes)

    def own_name(self, name: str) -> str:
        """Return the model's name for a tensor that a checkpoint may have under another name."""
        return replace_prefix(name, self._all_aliases)

    def spellings(self, name: str) -> set[str]:
        """Return the names by which a user may know a tensor or module."""
        return {name, self.module_name(name), self.text_only_name(name)}

    @cached_property
    def _all_aliases(self) -> dict[str, str]:
        return {**{module: own for own, module in self.module_prefixes.items()}, **self.aliases}

    @cached_property
    def blocks(self) -> list[Block]:
        """All blocks, in the order of the forward pass."""
        return [self.embedding, *self.layers, self.head]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for block in self.blocks for parameter in block.parameters}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors in the model's checkpoint, without LoRA factors."""
        return _stored_shapes(p for p in self.parameters.values() if p.role is not Role.ADAPTER)

    @cached_property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that training changes. With LoRA, that excludes the buffers."""
        parameters = self.parameters.values()
        return _stored_shapes(p for p in parameters if (p.requires_grad if self.adapted else p.is_checkpointed))

    @cached_property
    def tables(self) -> tuple[str, ...]:
        """The names of the embedding's and the LM head's weight, which have a row for each token. One may be tied."""
        names = (f"{block.name}.weight" for block in (self.embedding, self.head))
        return tuple(name for name in names if name not in self.new)

    @property
    def trainable_count(self) -> int:
        """The number of parameters that the optimizer updates."""
        return sum(math.prod(parameter.shape) for parameter in self.parameters.values() if parameter.requires_grad)

    @cached_property
    def frozen_prefix(self) -> list[Block]:
        """The blocks before the first one that has a trainable weight. They need no backward pass."""
        return list(takewhile(lambda block: not any(p.requires_grad for p in block.parameters), self.blocks))

    @property
    def parameter_count(self) -> int:
        """The number of parameters as transformers counts them, without LoRA factors and expert biases."""
        own = (p for p in self.parameters.values() if p.role is Role.BASE)
        return sum(math.prod(parameter.shape) for parameter in own)

    def map_parameters(self, change: Callable[[Parameter], Parameter]) -> "Model":
        """Return a copy of the model, with new layers, in which `change(parameter)` replaces each parameter."""
        changed = {id(parameter): change(parameter) for block in self.blocks for parameter in block.parameters}
        embedding, *layers, head = copy.deepcopy(self.blocks, changed)
        return replace(self, embedding=embedding, layers=layers, head=head)

    def param_shards(self, dims: ParallelDims, rank: int) -> dict[str, ParamShard]:
        """Return the shard of each parameter that `rank` owns under tensor and expert parallelism."""
        return {name: parameter.shard(dims, rank) for name, parameter in self.parameters.items()}

    @property
    def width(self) -> int:
        """The hidden size of the activations between blocks."""
        return self.embedding.parameters[0].shape[-1]

    def chunks(self, dims: ParallelDims) -> list[list[Block]]:
        """Return the blocks of each virtual stage. The first has the embedding, and the last has the LM head."""
        counts = layer_counts(dims, len(self.layers), *self._end_costs) if dims.pp > 1 else [len(self.layers)]
        edges = [0, *(edge + 1 for edge in accumulate(counts[:-1])), len(self.blocks)]
        return [self.blocks[start:stop] for start, stop in pairwise(edges)]

    @cached_property
    def _end_costs(self) -> tuple[float, float]:
        """The compute of the embedding and of the head, in units of a mean layer."""
        layers = sum(block.flops_per_token(self.seq_len) for block in self.layers) / max(len(self.layers), 1) or 1.0
        return _EMBEDDING_FLOPS * self.width / layers, self.head.flops_per_token(self.seq_len) / layers

    def stage(self, dims: ParallelDims, index: int) -> Sequence[Block]:
        """Return the blocks of all virtual stages of a pipeline stage."""
        return [block for chunk in self.chunks(dims)[index :: dims.pp] for block in chunk]

    def stages(self, dims: ParallelDims) -> dict[str, tuple[int, ...]]:
        """Return the pipeline stages that use each parameter. Only a tied parameter can have two."""
        found: dict[str, tuple[int, ...]] = {}
        for index in range(dims.pp):
            for name in {parameter.name: None for block in self.stage(dims, index) for parameter in block.parameters}:
                found[name] = (*found.get(name, ()), index)
        return found

    def check(self, dims: ParallelDims) -> None:
        """Raise an InputError if the model cannot be split by the tp, ep or pp degree."""
        raise_problems([*self._tp_problems(dims), *self._ep_problems(dims), *self._pp_problems(dims)])

    def _pp_problems(self, dims: ParallelDims) -> Iterator[str]:
        layers = len(self.layers)
        if not isinstance(dims.pp_layers, tuple) and dims.pp > max(layers, 1):
            yield (f"parallel.pp is {dims.pp}, but the model has {layers} layers. It can be 1 to {layers}.")
        if isinstance(dims.pp_layers, tuple) and sum(dims.pp_layers) != layers:
            yield (f"parallel.pp_layers adds up to {sum(dims.pp_layers)}, but the model has {layers} layers.")

    def _ep_problems(self, dims: ParallelDims) -> Iterator[str]:
        experts = math.gcd(*(p.experts.count for p in self.parameters.values() if p.experts))
        if not experts and dims.ep > 1:
            yield (f"parallel.ep is {dims.ep}, but the model has no experts. It can be 1.")
        if experts % dims.ep:
            yield (
                f"The model's {experts} experts are not divisible by ep={dims.ep}. "
                f"parallel.ep can be {divisors(experts)}, and must also divide dp x sp."
            )

    def _tp_problems(self, dims: ParallelDims) -> Iterator[str]:
        tp_dims = list(dict.fromkeys(parameter.tp_dim for parameter in self.parameters.values() if parameter.tp_dim))
        if indivisible := dict.fromkeys(f"{dim.count:,} {dim.noun}" for dim in tp_dims if not dim.can_shard(dims.tp)):
            largest = min(max(dim.count for dim in tp_dims), 1024)
            fits = [str(tp) for tp in range(1, largest + 1) if all(dim.can_shard(tp) for dim in tp_dims)]
            yield (
                f"The model's {' and '.join(indivisible)} are not divisible by tp={dims.tp}. "
                f"parallel.tp can be {', '.join(fits)}. parallel.sp accepts any number of ranks."
            )


def replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    """Replace the first key of `prefixes` that `name` starts with by that key's value."""
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def _stored_shapes(parameters: Iterable[Parameter]) -> dict[str, tuple[int, ...]]:
    return {stored.name: stored.shape for parameter in parameters for stored in parameter.unsharded.checkpoint_slices}
