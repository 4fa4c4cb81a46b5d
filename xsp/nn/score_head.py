"""The head of a reward model, which gives each document one score, as transformers' sequence classifiers do."""

from dataclasses import replace
from typing import Any

import numpy as np

from xsp.api.ops import Tensor
from xsp.comm.mesh import MeshShard
from xsp.comm.replicated import replicated_sum
from xsp.errors import InputError
from xsp.layout.dims import SP, TP
from xsp.layout.shard import Ints
from xsp.nn.blocks import Embedding, LMHead
from xsp.nn.head_outputs import HeadOutputs
from xsp.nn.model import Block, BlockContext, Model
from xsp.nn.norm import RMSNorm
from xsp.nn.parameter import Parameter, Weights

SCORE, CLASSIFIER = "score", "ForSequenceClassification"


class ScoreHead(Block):
    """The final norm, and a linear layer with one output for each document's last token that is not `padding`."""

    def __init__(self, norm: RMSNorm, table: Parameter, padding: int | None) -> None:
        self.name, self.norm, self.padding = SCORE, norm, padding
        self.weight = Parameter(f"{SCORE}.weight", (1, table.shape[1]), table.initial)

    def __call__(self, weights: Weights, x_TC: Tensor, shard: MeshShard, memo: BlockContext) -> tuple[Tensor, None]:
        ops, last_D = shard.mesh.ops, self._scored_tokens(shard)
        # Without sequence parallelism every tp rank has every token, and only the first one scores it.
        is_own_D = np.isin(last_D, shard.indices) & bool(shard.tp_ranges or not shard.mesh.index("tp"))
        rows = ops.from_numpy(np.searchsorted(shard.indices, last_D[is_own_D]))
        hidden_NC = ops.cast(ops.take(self.norm(weights, x_TC, shard), rows), "float32")
        own_N = ops.sum(hidden_NC * ops.cast(weights[self.weight.name], "float32"), 1)
        slots_D = np.where(is_own_D, np.cumsum(is_own_D), 0)
        partial_D = ops.take(ops.concat([ops.zeros([1], "float32"), own_N]), ops.from_numpy(slots_D))
        assert memo.loss_function
        scores_D = replicated_sum(partial_D, shard.mesh, (TP, SP))
        return memo.loss_function(HeadOutputs(shard, memo.loss_scale, scores=scores_D)), None

    def _scored_tokens(self, shard: MeshShard) -> Ints:
        ids, starts = shard.pack_fields["input_ids"], shard.cu_seqlens[:-1]
        latest = np.maximum.accumulate(np.arange(len(ids)) * (ids != self.padding))
        tokens: Ints = np.maximum(latest[shard.cu_seqlens[1:] - 1], starts)
        return tokens


def with_score_head(model: Model) -> Model:
    """Replace a model's LM head. The score's weight is new, unless the checkpoint has one."""
    embedding, head = model.embedding, model.head
    if not (isinstance(embedding, Embedding) and isinstance(head, LMHead)):
        raise InputError("This model's family has its own embedding or head, so xsp cannot give it a score head.")

    def export_config(config: dict[str, Any]) -> dict[str, Any]:
        config = model.export_config(config)
        stem = str((config.get("architectures") or [config["model_type"]])[0]).partition("For")[0]
        config.pop("num_labels", None)
        return config | {"architectures": [stem + CLASSIFIER], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}

    score = ScoreHead(head.norm, embedding.table, embedding.padding)
    return replace(
        model,
        head=score,
        tied={},
        is_ignored=lambda name: model.is_ignored(name) or name == f"{head.name}.weight",
        export_config=export_config,
        new=(score.weight.name,),
    )
