"""Interpret a preference record of TRL, LLaMA-Factory or ms-swift as a chosen and a rejected document."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from xsp.data.formats.chat_formats import PROMPTS, RESPONSES, TURN_LISTS, answer_of, chat_field, chat_of, has_turns
from xsp.data.formats.messages import is_generated
from xsp.data.formats.record_fields import RecordFields, check_characters, parsed_if_json
from xsp.data.formats.token_ids import PROMPT_IDS, Document, completion_document, integers
from xsp.errors import InputError
from xsp.tokenizer.chat_template import Chat

_CHOSEN_IDS, _REJECTED_IDS = ("chosen_ids", "chosen_input_ids"), ("rejected_ids", "rejected_input_ids")
_CHOSEN, _REJECTED = ("chosen", "chosen_messages"), ("rejected", "rejected_messages", "rejected_response")
PAIR_FIELDS = (*PROMPT_IDS, *_CHOSEN_IDS, *_REJECTED_IDS, *_CHOSEN, *_REJECTED)

_SAME = "The chosen and the rejected response are the same, so the pair expresses no preference."
_NO_PROMPT = (
    "The pair has no prompt, so each response's first token is not trained. data.columns can map one to 'prompt'."
)
_UNFINISHED = "The response follows another one of the assistant. It is trained as a new turn, not as a continuation."


class Continuation(NamedTuple):
    """A prompt and a response that are concatenated as plain text. Only the response has targets."""

    prompt: str
    response: str


Side = tuple[Chat | Continuation | list[int], list[int] | None]


def pair_of(record: RecordFields) -> Sequence[Side]:
    """Return the chosen and the rejected document of a record, each with its labels if it is token ids."""
    ids = [names[0] for names in map(record.present, (_CHOSEN_IDS, _REJECTED_IDS)) if names]
    sides = _token_pair(record, ids) if len(ids) == 2 else [(content, None) for content in _written_pair(record)]
    roles = [turn["role"] for turn in chosen.messages[-2:]] if isinstance(chosen := sides[0][0], Chat) else []
    record.warnings += [_UNFINISHED] * (roles == ["assistant"] * 2)
    record.warnings += [_SAME] * (sides[0] == sides[1])
    return sides


def _token_pair(record: RecordFields, names: Sequence[str]) -> Sequence[Document]:
    responses = [integers(record, name) for name in names]
    if empty := next((name for name, ids in zip(names, responses, strict=True) if not ids), None):
        raise InputError(f"{record.source(empty)!r} is empty.")
    if prompts := record.present(PROMPT_IDS):
        return [completion_document(integers(record, prompts[0]), ids) for ids in responses]
    shared = _shared_length(*responses)
    return [completion_document(ids[:shared], ids[shared:]) for ids in responses]


def _written_pair(record: RecordFields) -> Sequence[Chat | Continuation]:
    chosen, rejected = (next(iter(record.present(names)), None) for names in (_CHOSEN, _REJECTED))
    if rejected and not chosen and (field := chat_field(record)):
        return _with_masked_prompt(_chat_and_alternative(record, field, rejected))
    if not (chosen and rejected):
        found = ", ".join(repr(record.source(name)) for name in record.values)[:200] or "no field"
        raise InputError(
            "this objective needs a pair in each record: 'chosen' and 'rejected', 'chosen_ids' and 'rejected_ids', or "
            f"a chat and 'rejected_response'. This record has {found}. data.columns renames fields, as in "
            "{good: chosen}."
        )
    prompt = _prompt_field(record, chosen)
    is_text = not any(has_turns(record, name) for name in (prompt, chosen, rejected) if name)
    if is_text and (not prompt or (prompt == "prompt" and not record.filled(("system", "history", "tools")))):
        return _continuations(record, chosen, rejected)
    return _with_masked_prompt([_chat(chat_of(record, prompt or side, side)) for side in (chosen, rejected)])


def _prompt_field(record: RecordFields, chosen: str) -> str | None:
    """Return the field that the responses follow, or None if they include their prompt."""
    value = parsed_if_json(record.values[chosen])
    # UltraFeedback has complete chats, and repeats the chosen one in 'messages' and its question in 'prompt'.
    for name in record.present(TURN_LISTS):
        if parsed_if_json(record.values[name]) != value:
            return name
        record.take(name)
    prompt = next(iter(record.filled(PROMPTS)), None)
    if prompt and not has_turns(record, prompt):
        turns = answer_of(record, chosen)
        if len(turns) > 1 and any(turn.get("content") == record.values[prompt] for turn in turns):
            record.take(prompt)
            return None
    return prompt


def _continuations(record: RecordFields, *names: str) -> list[Continuation]:
    prompt, texts = record.string("prompt"), [record.string(name) for name in names]
    for name, text in zip(("prompt", *names), (prompt, *texts), strict=True):
        check_characters(name, text)
    if not prompt:  # As in TRL, a space at the end of the common start belongs to the responses.
        prompt = texts[0][: _shared_length(*texts)].removesuffix(" ")
        texts = [text[len(prompt) :] for text in texts]
        record.warnings += [_NO_PROMPT] * (not prompt)
    return [Continuation(prompt, text) for text in texts]


def _chat_and_alternative(record: RecordFields, field: str, rejected: str) -> list[Chat]:
    """Read ms-swift's format, in which the record is the chosen chat, and one field replaces its end or all of it."""
    chosen, ending = _chat(chat_of(record, field)), answer_of(record, rejected)
    check_characters(rejected, ending)
    roles = [message["role"] for message in chosen.messages]
    if "user" not in roles or roles[-1] != "assistant":
        response = record.source(next(iter(record.present(RESPONSES)), field))
        raise InputError(f"{response!r} must end with the chosen response, after a user's message.")
    if not is_generated(ending[0]):
        kept = int(roles[0] == "system" != ending[0]["role"])
    else:
        kept = len(roles) - (roles[::-1].index("user") if has_turns(record, rejected) else 1)
    return [chosen, replace(chosen, messages=[*chosen.messages[:kept], *ending])]


def _chat(content: Chat | str) -> Chat:
    if not isinstance(content, Chat) or not any(map(is_generated, content.messages)):
        raise InputError("each side of a pair needs a response of the assistant.")
    return content


def _with_masked_prompt(chats: Sequence[Chat]) -> list[Chat]:
    """Exclude the responses that both chats start with from the targets."""
    shared = _shared_length(*(chat.messages for chat in chats))
    prompt = [turn | {"loss": False} if is_generated(turn) else turn for turn in chats[0].messages[:shared]]
    return [replace(chat, messages=[*prompt, *chat.messages[shared:]], is_completion=False) for chat in chats]


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common start that leaves at least one item on each side."""
    limit = max(min(len(first), len(second)) - 1, 0)
    return next((at for at in range(limit) if first[at] != second[at]), limit)
