"""The MoE routing that a dry run assumes, because meta tensors have no router scores to read."""

import numpy as np

from xsp.api.portable.moe import even_choices
from xsp.comm.mesh import MeshShard
from xsp.layout.shard import Ints, even_split

PEER_TOKENS = "peer_tokens"
"""The key in `Shard.shared_cache` under which a dry run supplies the tokens of each rank in this micro-batch."""


def assumed_expert_counts(top_k: int, experts: int, senders: int, shard: MeshShard) -> Ints:
    """Return the [senders, ep ranks, experts] token counts that result if every rank routes its tokens evenly.

    `senders` tp ranks divide their tokens. Unless the dry run has supplied the ranks' tokens, the other dp ranks' packs
    are assumed to be as long as this one.
    """
    dims, known = shard.mesh.dims, shard.shared_cache.get(PEER_TOKENS)
    ranks = shard.mesh.group(dims.experts).ranks
    tokens = [known(rank) if known else sum(map(len, shard.sp_ranges[dims.index("sp", rank)])) for rank in ranks]
    counts = {
        total: [
            np.bincount(even_choices(len(own), top_k, experts).ravel(), minlength=experts)
            for (own,) in even_split(total, senders)
        ]
        for total in set(tokens)
    }
    return np.stack([counts[total] for total in tokens], 1)
