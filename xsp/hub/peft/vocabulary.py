"""The changes that an adapter needs in its base model: new tokens, resized embeddings and an untied LM head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xsp.errors import InputError
from xsp.hub.export_files.tokenizer import TEMPLATE_FILE
from xsp.hub.peft.adapter import locate_adapter
from xsp.hub.peft.keys import base_tensors
from xsp.hub.peft.options import MERGE_ADVICE, read_options
from xsp.hub.remote import Repository
from xsp.hub.source import ModelSource
from xsp.hub.weights.reader import WeightReader
from xsp.io.json import read_json_object
from xsp.nn.lora.whole_modules import is_inside, modules_named
from xsp.nn.model import Model


@dataclass(frozen=True)
class AdapterVocabulary:
    """What an adapter's files say about the embedding and the LM head that it was trained with."""

    rows: int | None
    """The size of the adapter's own embedding or LM head, if it contains one."""
    untied: bool
    """Whether the adapter trains its own copy of a weight that the model ties, as PEFT does by default."""
    tokens: dict[int, str]
    """The tokens that the adapter's tokenizer has and the model's lacks, by id."""
    template: Path | None
    """The adapter's chat template, if it has one."""

    @classmethod
    def of(cls, path: str, source: ModelSource, model: Model) -> "AdapterVocabulary":
        name, config, file = locate_adapter(path)
        options, weights = read_options(read_json_object(config), str(config), model), WeightReader([file], name)
        tables = [weights.shapes[key] for key, own in base_tensors(weights, model).items() if own in model.tables]
        saved = {module for modules in modules_named(options.modules_to_save, model).values() for module in modules}
        untied = not options.keeps_ties and any(is_inside(own, saved) for pair in model.tied.items() for own in pair)
        tokenizer = config.with_name("tokenizer.json")
        if name != str(config.parent) and tables:  # The adapter is on the Hub, and its folder is named by the commit.
            Repository(name, config.parent.name).file(tokenizer.name)
        tokens = _new_tokens(read_json_object(tokenizer), source) if tokenizer.is_file() else {}
        rows, template = next((shape[0] for shape in tables if len(shape) == 2), None), config.with_name(TEMPLATE_FILE)
        return cls(rows, untied, tokens, template if template.is_file() else None)

    def check_ids(self, source: ModelSource) -> None:
        """Reject the adapter unless the tokenizer of `source` gives its tokens the ids that they were trained with."""
        tokenizer = source.hf_tokenizer()
        for number, token in self.tokens.items():
            if tokenizer.token_id(token) != number:
                raise InputError(
                    f"lora.path: the adapter's tokenizer gives {token!r} the id {number}, and adding its tokens to the "
                    f"model's tokenizer gives {tokenizer.token_id(token)}. {MERGE_ADVICE}."
                )


def _new_tokens(description: dict[str, Any], source: ModelSource) -> dict[int, str]:
    added = description.get("added_tokens")
    if not isinstance(added, list) or not added or not source.file("tokenizer.json"):
        return {}
    tokenizer = source.hf_tokenizer()
    by_id = {
        token["id"]: token["content"] for token in added if isinstance(token, dict) and {"id", "content"} <= {*token}
    }
    return {number: token for number, token in sorted(by_id.items()) if tokenizer.token_id(token) is None}
