"""The division of a model's layers among the virtual stages of a pipeline."""

from functools import lru_cache

from xsp.layout.dims import EVEN, ParallelDims
from xsp.layout.shard import even_split


@lru_cache(maxsize=64)
def layer_counts(dims: ParallelDims, layers: int, embedding: float, head: float) -> list[int]:
    """Return the number of layers in each virtual stage. `embedding` and `head` are costs in units of one layer."""
    pp, count = dims.pp, dims.pp * dims.pp_chunks
    if dims.pp_layers == EVEN:
        return _even(layers, count)
    if isinstance(dims.pp_layers, tuple) and len(dims.pp_layers) == count:
        return list(dims.pp_layers)
    if isinstance(dims.pp_layers, tuple):
        by_stage = [_even(own, dims.pp_chunks) for own in dims.pp_layers]
        return [by_stage[chunk % pp][chunk // pp] for chunk in range(count)]
    counts, costs = [0] * count, [0.0] * count
    costs[0], costs[-1] = embedding, head
    for _ in range(layers):
        # Among equals a later stage gets the layer, because it holds the activations of fewer micro-batches.
        stage = min(reversed(range(pp)), key=lambda stage: sum(costs[stage::pp]))
        chunk = min(range(stage, count, pp), key=costs.__getitem__)
        counts[chunk], costs[chunk] = counts[chunk] + 1, costs[chunk] + 1
    return counts


def _even(layers: int, parts: int) -> list[int]:
    return [len(part) for (part,) in even_split(layers, parts)]
