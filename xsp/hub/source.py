"""Resolution of `model.path` to a local folder or a Hub repository, whose files are downloaded on first use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xsp.config.compat.mindformers.inline_model import read_inline
from xsp.config.compat.mindformers.reader import SUFFIXES
from xsp.config.schema import ModelConfig
from xsp.errors import InputError
from xsp.hub.config.hf_config import HFConfig
from xsp.hub.modelscope import ModelScopeSnapshot, open_snapshot
from xsp.hub.remote import Repository, open_repository
from xsp.hub.tokenizer import ModelTokenizer
from xsp.hub.weights.convert_bin import BIN_FILE, BIN_INDEX_FILE, converted
from xsp.hub.weights.fp8 import BlockShape, block_of
from xsp.hub.weights.reader import WeightReader, indexed_files
from xsp.io.cache import expanded
from xsp.io.json import read_json_object
from xsp.io.safetensors import INDEX_FILE, SINGLE_FILE
from xsp.io.text import numbered_lines
from xsp.nn.model import Model
from xsp.tokenizer.hf import TOOL_TEMPLATE_FILE, TextEncoder, TokenizerPatch

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

_AUX_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)


@dataclass(frozen=True)
class ModelSource:
    """The config and the files of a model.

    It can be pickled, so one process can find and download the files for all ranks of a node.
    """

    name: str
    config: dict[str, Any]
    config_file: Path
    repository: Repository | None = None
    weight_files: tuple[Path, ...] = ()
    origin: str = ""
    """Where the config came from, for error messages, if that is not `config_file`."""
    chat_template: Path | None = None
    """The file of `model.chat_template`."""
    chat_template_text: str = ""
    """The content of that file when the job started."""
    added_tokens: tuple[str, ...] = ()
    """The tokens of `model.add_tokens`."""
    min_vocabulary: int = 0
    """The number of embedding rows that the tokenizer needs with those tokens."""
    modelscope: ModelScopeSnapshot | None = None
    """Set instead of `repository` for a model from ModelScope, whose id and revision would mean nothing to PEFT."""

    @property
    def _remote(self) -> Repository | ModelScopeSnapshot | None:
        return self.repository or self.modelscope

    def settings(self, overrides: Mapping[str, Any] | None = None) -> HFConfig:
        """Return a reader of the config, with `overrides` applied and with room for the added tokens."""
        origin = f"{self.name}/config.json" if self.repository else str(self.config_file)
        overrides = dict(overrides or {})
        settings = HFConfig(self.config, self.origin or origin, overrides)
        if self.min_vocabulary and (settings.text or settings).size("vocab_size") < self.min_vocabulary:
            grown = {"vocab_size": self.min_vocabulary}
            if isinstance(nested := overrides.get("text_config"), dict):
                overrides["text_config"] = nested | grown
            return HFConfig(self.config, settings.origin, overrides | grown)
        return settings

    @property
    def vocabulary(self) -> int | None:
        """The `vocab_size` of the stored config, without overrides and added tokens."""
        sizes = (level.get("vocab_size") for level in reversed(self._levels))
        return next((size for size in sizes if isinstance(size, int)), None)

    def is_resized_for(self, model: Model) -> bool:
        """Return whether `model` has another vocabulary size than the stored weights."""
        return self.vocabulary not in (None, model.vocabulary)

    def ties_embeddings(self, model: Model) -> bool:
        """Return whether the stored config ties the LM head to the embedding."""
        stated = [level["tie_word_embeddings"] for level in self._levels if "tie_word_embeddings" in level]
        return any(stated) if stated else model.tied_by_default

    @property
    def _levels(self) -> list[dict[str, Any]]:
        return [level for level in (self.config, self.config.get("text_config")) if isinstance(level, dict)]

    @property
    def fp8_block(self) -> BlockShape | None:
        """The block shape of the FP8 weights, if any. It describes the stored files, so overrides do not apply."""
        blocks = (block_of(level.get("quantization_config")) for level in self._levels)
        return next(filter(None, blocks), None)

    def fetch_weights(self) -> "ModelSource":
        """Return this source with its weights on disk. After that, `weights` needs no network."""
        return self if self.weight_files else replace(self, weight_files=self._find_weights())

    def weights(self) -> WeightReader:
        return WeightReader(self.fetch_weights().weight_files, self.name, self.fp8_block)

    def tokenizer(self, model: Model) -> Any:
        """Load the tokenizer that the family of `model` chooses."""
        tokenizer = model.tokenizer(self) if model.tokenizer else self.hf_tokenizer()
        if (self.added_tokens or self.chat_template) and not isinstance(tokenizer, TextEncoder):
            raise _fixed_tokenizer_error(self, "this model's family has its own")
        return tokenizer

    def tokenizer_file(self, name: str) -> Path:
        """Return a file that the tokenizer needs, or raise an InputError that names it."""
        return self._required(name, "Text and chat records need it, but records of input_ids do not.")

    def hf_tokenizer(self, patch: TokenizerPatch | None = None) -> ModelTokenizer:
        """Load tokenizer.json, with the model's special tokens and chat template."""
        file = self.tokenizer_file("tokenizer.json")
        if self.file("chat_template.jinja"):  # Download the templates now. The encoder looks for them next to `file`.
            self.file(TOOL_TEMPLATE_FILE)
        # Older checkpoints list their special tokens in a separate file.
        options: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if found := self.file(name):
                options |= {key: value for key, value in read_json_object(found).items() if value is not None}
        return ModelTokenizer(file, options, self.config, patch, self.chat_template, self.added_tokens)

    def aux_files(self) -> list[Path]:
        """Return the tokenizer, chat template and generation files that an exported model should keep."""
        return [file for name in _AUX_FILES if (file := self.file(name))]

    def file(self, name: str) -> Path | None:
        """Return one of the model's files, and download it if necessary. Return None if there is no such file."""
        if self._remote:
            return self._remote.file(name)
        file = self.config_file.parent / name
        return file if file.is_file() else None

    def _required(self, name: str, advice: str) -> Path:
        file = self.file(name)
        if file is None:
            raise self._missing_file_error(name, advice)
        return file

    def _find_weights(self) -> tuple[Path, ...]:
        if files := self._weight_files(SINGLE_FILE, INDEX_FILE):
            return files
        if files := self._weight_files(BIN_FILE, BIN_INDEX_FILE):
            return converted(files)
        raise self._missing_file_error(
            f"{SINGLE_FILE}, {BIN_FILE} or index of either", "To train without weights, set model.init=random."
        )

    def _weight_files(self, single: str, index: str) -> tuple[Path, ...]:
        if file := self.file(single):
            return (file,)
        if file := self.file(index):
            names = indexed_files(file)
            if self._remote:
                self._remote.download(names)
            return tuple(self._required(name, f"{index} names it.") for name in names)
        return ()

    def _missing_file_error(self, what: str, advice: str) -> InputError:
        if self._remote and self._remote.cache_only:
            cache = "ModelScope cache" if self.modelscope else "cache"
            return InputError(f"The {cache} has no {what} of {self.name}, and {self._remote.cache_only}. {advice}")
        return InputError(f"{self.name if self._remote else self.config_file.parent} has no {what}. {advice}")


def customized(source: ModelSource, model: ModelConfig) -> ModelSource:
    """Return `source` with the chat template and the new tokens that the `model` section of a config names."""
    source = replace(source, added_tokens=model.add_tokens)
    if model.chat_template:
        text = "".join(line for _, line in numbered_lines(model.chat_template, "model.chat_template file"))
        if not text.strip():
            raise InputError(f"The model.chat_template file {model.chat_template!r} is empty.")
        if re.match(r'\s*\{\s*"', text):
            raise InputError(
                f"The model.chat_template file {model.chat_template!r} is JSON, and not Jinja. Save the text of its "
                "'chat_template' entry in a file of its own."
            )
        source = replace(source, chat_template=expanded(model.chat_template), chat_template_text=text)
    if (source.added_tokens or source.chat_template) and not source.file("tokenizer.json"):
        raise _fixed_tokenizer_error(source, f"{source.name} has no such file")
    if source.chat_template:
        source.hf_tokenizer().end_of_turn_ids  # noqa: B018  # This rejects a template that does not compile.
    return replace(source, min_vocabulary=_size_with_new_tokens(source, model)) if source.added_tokens else source


def _size_with_new_tokens(source: ModelSource, model: ModelConfig) -> int:
    stored, size = replace(source, added_tokens=()).hf_tokenizer(), source.hf_tokenizer().size
    if ordinary := next(filter(stored.is_ordinary, source.added_tokens), None):
        raise InputError(
            f"model.add_tokens has {ordinary!r}, which is already an ordinary token. As a special token, it would "
            "split every word that contains it, and be left out of generated text."
        )
    if isinstance(asked := model.overrides.get("vocab_size"), int) and asked < size:
        raise InputError(f"model.overrides.vocab_size is {asked:,}, but model.add_tokens needs at least {size:,}.")
    return size


def _fixed_tokenizer_error(source: ModelSource, reason: str) -> InputError:
    return InputError(
        f"model.{'add_tokens' if source.added_tokens else 'chat_template'} needs a tokenizer that is read from "
        f"tokenizer.json, but {reason}. xsp cannot change other tokenizers, such as ChatGLM3's."
    )


def locate(path: str) -> ModelSource:
    """Find a model in a folder, a JSON config, a MindFormers YAML file, ModelScope or the Hugging Face Hub.

    Only the config is downloaded.
    """
    if not path:
        raise InputError("model.path is empty. Set it to a folder, a config.json or a hub id.")
    try:
        if path.lower().endswith(SUFFIXES):
            return ModelSource(path, *read_inline(path), origin=f"{path}: model")
        if config := _local_config(path):
            return ModelSource(path, read_json_object(config), config)
        return _on_hub(path)
    except (OSError, RuntimeError) as error:  # RuntimeError is raised for an unknown ~user.
        raise InputError(f"model.path: cannot open {path}: {error}") from None


def _on_hub(name: str) -> ModelSource:
    try:
        snapshot = open_snapshot(name)
        repository, config = (None, snapshot.folder / "config.json") if snapshot else open_repository(name)
    except InputError as error:
        raise InputError(f"model.path: there is no folder {Path(name).absolute()}. As a hub id, {error}") from None
    return ModelSource(name, read_json_object(config), config, repository, modelscope=snapshot)


def _local_config(path: str) -> Path | None:
    # Do not resolve symlinks: in the Hub cache config.json is a link, and the other files are next to the link.
    location = Path(path).expanduser().absolute()
    named_json = location.suffix.lower() == ".json"
    if location.is_dir():
        if not (location / "config.json").is_file():
            raise InputError(f"model.path: the folder {location} has no config.json.")
        return location / "config.json"
    if location.exists():
        if not named_json:
            raise InputError(
                f"model.path: {location} is not a JSON config. Pass the model's folder or its config.json."
            )
        return location
    if named_json or not _HUB_ID.fullmatch(path):
        raise InputError(f"model.path: there is no file or folder {location}.")
    return None
