"""The Hugging Face tokenizer (tokenizer.json). It encodes text and chats to the same token ids as transformers."""

import hashlib
import json
import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xsp.errors import InputError
from xsp.io.json import read_json_object
from xsp.io.text import numbered_lines
from xsp.layout.shard import IGNORE
from xsp.tokenizer.assistant_mask import AssistantSpans
from xsp.tokenizer.chat_template import Chat, ChatTemplate, EncodedChat, is_trained
from xsp.tokenizer.messages import validated
from xsp.tokenizer.pieces import Rows, compact, ids_in_pieces, in_pieces, is_long
from xsp.tokenizer.versions import Span, load_tokenizer, with_added_tokens

TokenizerPatch = Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]]
"""Receives the contents of tokenizer.json and tokenizer_config.json, and returns new entries for tokenizer.json."""

_TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_SECOND_BOS = (
    "The text starts with the BOS token that the tokenizer adds too, so it occurs twice. Remove it from the text."
)


class TextEncoder:
    """A tokenizer.json. `options` is the content of tokenizer_config.json, and `config` that of config.json.

    `chat_template` replaces all of the model's templates, and `added_tokens` are added as special tokens.
    """

    def __init__(
        self,
        file: Path,
        options: Mapping[str, Any],
        config: Mapping[str, Any],
        patch: TokenizerPatch | None = None,
        chat_template: Path | None = None,
        added_tokens: Sequence[str] = (),
    ) -> None:
        description = read_json_object(file) | {"truncation": None, "padding": None}
        try:
            if patch:
                description |= patch(description, options)
            added, split = options.get("added_tokens_decoder") or {}, bool(options.get("split_special_tokens"))
            self._tokenizer = load_tokenizer(json.dumps(description), added, split, added_tokens)
        except Exception as error:  # The tokenizers package raises plain Exception.
            raise InputError(f"{file} is not a tokenizer that the tokenizers package can load: {error}.") from None
        self.eos_id = self._find_eos(file, options.get("eos_token"), config.get("eos_token_id"))
        self._file, self._options, self._added = file, options, added_tokens
        self._own_template = chat_template
        self._span_finders: dict[str, AssistantSpans] = {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever the token ids or the labels could change."""
        from tokenizers import __version__

        written = [file.read_bytes() if os.access(file, os.R_OK) else None for file in self._template_files.values()]
        rules = self._tokenizer.editable.to_str()
        facts = (__version__, rules, json.dumps(self._options, sort_keys=True), self.eos_id, written)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    @cached_property
    def size(self) -> int:
        """The highest token id plus one."""
        return int(max(self._tokenizer.encoder.get_vocab().values())) + 1

    @cached_property
    def end_of_turn_ids(self) -> list[int]:
        """The tokens with which the chat template ends a response. Training teaches them, and generation must stop."""
        names = [name for name in ("default", "tool_use") if self._templates.get(name, (None,))[0]]
        tokens = [token for name in names for token in self._span_finder(name).traits({}).end_of_turn_tokens]
        return [number for number in map(self.token_id, dict.fromkeys(tokens)) if number is not None]

    @property
    def has_template(self) -> bool:
        return any(source for source, _ in self._templates.values())

    def token_id(self, text: str) -> int | None:
        """Return the id of the token with exactly this text, or None if there is no such token."""
        number = self._tokenizer.encoder.token_to_id(text)
        return None if number is None else int(number)

    def to_json(self) -> str:
        """Return the model's tokenizer.json with the added tokens, as an export should store it."""
        added = self._options.get("added_tokens_decoder") or {}
        return str(with_added_tokens(json.dumps(read_json_object(self._file)), added, self._added).to_str())

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Return the ids of each text, without truncation, with the special tokens and one final EOS token."""
        try:
            short = iter(self._tokenizer.encode([text for text in texts if not is_long(text)]))
            with ThreadPoolExecutor() as threads:  # The tokenizers package releases the GIL.
                long = threads.map(self._encode_long, filter(is_long, texts))
                documents = [next(long) if is_long(text) else next(short) for text in texts]
        except (TypeError, UnicodeError):
            raise InputError("A text is not valid Unicode: it may have an unpaired surrogate, like \\ud83d.") from None
        for ids in documents:
            if not ids or ids[-1] != self.eos_id:
                ids.append(self.eos_id)
        return list(documents)

    def _encode_long(self, text: str) -> "array[int]":
        (bare,), (framed,) = (self._tokenizer.encode([text[:1000]], special) for special in (False, True))
        before = max(at for at in range(len(framed) - len(bare) + 1) if framed[at : at + len(bare)] == bare)
        ids = ids_in_pieces(text, lambda piece: self._tokenizer.encode([piece], special=False)[0])
        ids[:0] = array("i", framed[:before])
        ids.extend(framed[before + len(bare) :])
        return ids

    def text_warnings(self, ids: Sequence[int]) -> list[str]:
        """Return the warnings about the ids that `encode` gave for one text."""
        return [_SECOND_BOS] if len(ids) > 2 and ids[0] == ids[1] and ids[0] in self._leading_ids else []

    @cached_property
    def _leading_ids(self) -> list[int]:
        return self._tokenizer.encode([""])[0][:1]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, including the special tokens."""
        return str(self._tokenizer.encoder.decode(list(ids), skip_special_tokens=False))

    def encode_chat(self, chat: Chat) -> EncodedChat:
        """Return the ids of a chat as the chat template renders it, and labels for the assistant's responses."""
        name = "tool_use" if chat.tools is not None and "tool_use" in self._templates else "default"
        if chat.is_completion and not chat.tools and not self.has_template:
            return self._encode_completion(chat)
        text, spans, warnings = self._span_finder(name).find(chat)
        if not is_long(text):
            return EncodedChat(*self._labelled(text, spans), warnings)

        def encode(start: int, end: int) -> Rows:
            inside = [(max(a, start) - start, min(b, end) - start) for a, b in spans if a < end and b > start]
            return np.array(self._labelled(text[start:end], inside), np.int32).T

        rows = in_pieces(text, encode)
        return EncodedChat(compact(rows[:, 0]), compact(rows[:, 1]), warnings)

    def _labelled(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        ids, ranges = self._tokenizer.encode_spans(text, spans)
        labels = [IGNORE] * len(ids)
        for first, stop in ranges:
            labels[first:stop] = ids[first:stop]
        return ids, labels

    def _encode_completion(self, chat: Chat) -> EncodedChat:
        """Concatenate a prompt and its completion as TRL does."""
        *prompts, completion = (message.get("content", "") for message in validated(chat))
        prompt, ids = self.encode(["".join(prompts), "".join((*prompts, completion))])
        labels = labels_after(prompt, ids) if is_trained(chat.messages[-1]) else np.full(len(ids), IGNORE, np.int32)
        return EncodedChat(ids, labels.tolist() if isinstance(ids, list) else compact(labels), self.text_warnings(ids))

    def _span_finder(self, name: str) -> AssistantSpans:
        if name not in self._span_finders:
            self._span_finders[name] = self._compile(name)
        return self._span_finders[name]

    @property
    def _template_files(self) -> dict[str, Path]:
        if self._own_template:
            return {"default": self._own_template}
        files = {"default": self._file.with_name(_TEMPLATE_FILE), "tool_use": self._file.parent / TOOL_TEMPLATE_FILE}
        return {name: file for name, file in files.items() if file.is_file()} if files["default"].is_file() else {}

    @cached_property
    def _templates(self) -> dict[Any, tuple[Any, Path]]:
        """The source and file of each chat template, by name. As in transformers, the .jinja file has priority."""
        if files := self._template_files:
            return {name: (_text_of(file), file) for name, file in files.items()}
        given, file = self._options.get("chat_template"), self._file.with_name("tokenizer_config.json")
        if isinstance(given, list):
            given = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
        named = given if isinstance(given, dict) else {"default": given}
        return {name: (source, file) for name, source in named.items()}

    def _compile(self, name: str) -> AssistantSpans:
        source, file = self._templates.get(name, (None, None))
        if not source or not isinstance(source, str):
            raise InputError(
                "this record is a chat, and the model has no chat template. Set model.chat_template to a Jinja "
                "file, or use records of text or input_ids."
            )
        extra = self._options.get("extra_special_tokens")
        tokens = {"eos_token": self._tokenizer.encoder.id_to_token(self.eos_id) or ""}
        for key, token in {**self._options, **(extra if isinstance(extra, dict) else {})}.items():
            if key.endswith("_token") and isinstance(content := _content(token), str):
                tokens[key] = content
        controls = self._tokenizer.added_tokens.values()
        return AssistantSpans(ChatTemplate(source, str(file), tokens), [tokens["eos_token"], *controls])

    def _find_eos(self, file: Path, token: Any, model_ids: Any) -> int:
        if token := _content(token):
            eos = self._tokenizer.encoder.token_to_id(str(token))
            if eos is None:
                raise InputError(f"{file} does not have the eos_token {token!r} that tokenizer_config.json names.")
            return int(eos)
        eos = model_ids[0] if isinstance(model_ids, list) and model_ids else model_ids
        if type(eos) is not int or eos < 0:
            raise InputError(
                f"The model in {file.parent} has no EOS token to end documents with. Set eos_token in its "
                "tokenizer_config.json, or eos_token_id in its config.json."
            )
        return eos


def labels_after(prompt: Sequence[int], ids: Sequence[int]) -> Rows:
    """Return labels for the `ids` of a text that starts with an encoded `prompt`. A token that spans both has one."""
    shared = next((at for at, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt) - 1)
    labels = np.array(ids, np.int32)
    labels[:shared] = IGNORE
    return labels


def _text_of(template: Path) -> str:
    return "".join(line for _, line in numbered_lines(str(template), "chat template"))


def _content(token: Any) -> Any:
    """Return the text of a special token, which a config stores as a string or as an object with options."""
    return token.get("content") if isinstance(token, dict) else token
