"""Convert a record to a chat, whether it has a list of turns or a prompt and a response."""

import re
from typing import Any

from xsp.data.formats.messages import Message, is_generated, messages_of
from xsp.data.formats.record_fields import RecordFields, as_string, check_characters, is_objects, parsed_if_json
from xsp.data.formats.tool_calls import tools_of
from xsp.data.formats.unsupported import media_error, reject_classification
from xsp.errors import InputError
from xsp.tokenizer.chat_template import Chat

TURN_LISTS = ("messages", "conversations", "conversation", "dialogs")
PROMPTS = ("instruction", "prompt", "query", "question", "problem", "input")
RESPONSES = (
    *("output", "response", "completion"),
    *("answer", "solution", "target", "targets", "answers", "answer_key", "content"),
)
_SYSTEMS = ("system", "system_prompt")
_OPTIONS = (*_SYSTEMS, "context", "history", "tools", "functions", "chat_template_kwargs")
CHAT_FIELDS = (*TURN_LISTS, *PROMPTS, *RESPONSES, *_OPTIONS)

_USUAL_RESPONSE = {"prompt": "completion", "query": "response"}
_ALIASES = frozenset(("question", "problem", *RESPONSES[3:]))
"""Names that have no order of precedence. A math dataset's 'solution' and 'answer' could each be the response."""
_INLINE_MEDIA = re.compile(r"<(img|audio|video)>[^<>\s]+</\1>")


def chat_field(record: RecordFields) -> str | None:
    """Return the field that makes the record a chat: its list of turns, or a prompt that has a response."""
    lists = record.present(TURN_LISTS)
    if lists and (lists[0] in TURN_LISTS[:2] or "instruction" not in record):
        return lists[0]
    prompts = record.filled(PROMPTS[:-1]) or record.present(PROMPTS)
    return prompts[0] if prompts and record.present(RESPONSES) else next(iter(lists), None)


def chat_of(record: RecordFields, field: str, response: str | None = None) -> Chat | str:
    """Return the record's chat, or its text if it is pretraining data in the form of a chat.

    For one side of a pair, `response` names the field that follows `field`, or is `field` itself.
    """
    is_completion = False
    if response and field not in PROMPTS:
        asked = [] if field == response else _as_prompt(_turns(record, field))
        messages = _prompt_once(asked, answer_of(record, response)) if asked else answer_of(record, response)
    elif field in TURN_LISTS:
        messages = _turns(record, field)
        if (text := _pretraining_text(messages, field)) is not None:
            check_characters(field, text)
            return text
    else:
        response = response or _response_field(record, field)
        messages = _exchanges(record, field, response)
        is_completion = (field, response) == ("prompt", "completion") and _is_plain(record)
    if messages and not any(map(is_generated, messages)):
        reject_classification(record)
    messages, tools, arguments = _with_system(messages, record), tools_of(record), _template_arguments(record)
    for name, value in ((field, messages), ("tools", tools), ("chat_template_kwargs", arguments)):
        if value:
            check_characters(name, value)
    # Only in the format of transformers does an empty list of tools differ from no tools.
    tools = tools if field == "messages" else tools or None
    return Chat(messages, tools, arguments, is_completion and len(messages) == 2 and not tools)


def has_turns(record: RecordFields, field: str) -> bool:
    """Return whether a field is a turn or a list of turns, and not text."""
    value = record.values[field] if field == "instruction" else parsed_if_json(record.values[field])
    return _is_turns([value] if isinstance(value, dict) else value)


def answer_of(record: RecordFields, field: str) -> list[Message]:
    """Return the messages of a field that has turns, or else the assistant's message with its text."""
    if not has_turns(record, field):
        return [{"role": "assistant", "content": record.string(field)}]
    turns = parsed_if_json(record.take(field))
    return messages_of([turns] if isinstance(turns, dict) else turns, field, record)


def _as_prompt(messages: list[Message]) -> list[Message]:
    """Mask the responses in a prompt. As in TRL, only the completion is trained."""
    return [message | {"loss": False} if is_generated(message) else message for message in messages]


def _turns(record: RecordFields, field: str) -> list[Message]:
    if not is_objects(turns := record.structure(field)):
        keys = "'from' and 'value'" if field == "conversations" else "'role' and 'content'"
        raise record.invalid(field, f"a list of objects with {keys}")
    return messages_of(turns, field, record)


def _pretraining_text(messages: list[Message], field: str) -> str | None:
    """Return the text of XTuner's pretraining records, which have the role 'pretrain' or an empty input."""
    if field == "conversation" and len(messages) == 2 and messages[0] == {"role": "user", "content": ""}:
        messages = [messages[1] | {"role": "pretrain"}]
    if not any(message["role"] == "pretrain" for message in messages):
        return None
    if len(messages) > 1 or "loss" in messages[0]:
        raise InputError("a message with the role 'pretrain' is plain text, so it must be alone and have no mask.")
    return str(messages[0].get("content", ""))


def _response_field(record: RecordFields, prompt: str) -> str:
    responses = record.filled(RESPONSES[:3]) or record.present(RESPONSES)
    for names, what in ((record.filled(PROMPTS[:-1]), "prompt"), (responses, "response")):
        if len(names) > 1 and names[0] in _ALIASES:
            first, second = map(record.source, names[:2])
            raise InputError(
                f"either {first!r} or {second!r} could be the {what}. Choose one with data.columns, such as "
                f"data.columns.{second}={'instruction' if what == 'prompt' else 'response'}."
            )
    return _USUAL_RESPONSE[prompt] if _USUAL_RESPONSE.get(prompt) in responses else responses[0]


def _exchanges(record: RecordFields, prompt: str, response: str) -> list[Message]:
    """Return the messages of a record that has a prompt, a response and perhaps a history."""
    history, answer = _history(record), record.values[response]
    if response not in RESPONSES:  # A pair has only its last response as targets, and a CSV file has its turns as JSON.
        history, answer = _as_prompt(history), parsed_if_json(answer)
    if turns := _prompt_turns(record, prompt):
        asked, answer = _as_prompt(messages_of(turns, prompt, record)), parsed_if_json(answer)
    else:
        asked = [{"role": "user", "content": _prompt_text(record, prompt)}]
    if not _is_turns(turns := [answer] if isinstance(answer, dict) else answer):
        return [*history, *asked, {"role": "assistant", "content": record.string(response)}]
    record.take(response)
    answered = messages_of(turns, response, record)
    return [*history, *_prompt_once(asked, answered)]


def _prompt_once(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """Join a prompt and its completion. Preference data often repeats the prompt at the start of each completion."""
    system = completion[:1] if completion[0]["role"] == "system" != prompt[0]["role"] else []
    repeated = [(message["role"], message.get("content")) for message in (*system, *prompt)]
    if [(message["role"], message.get("content")) for message in completion[: len(repeated)]] == repeated:
        return [*system, *prompt, *completion[len(repeated) :]]
    return [*prompt, *completion]


def _prompt_turns(record: RecordFields, field: str) -> list[dict[str, Any]]:
    """Return the turns of a prompt, or nothing if it is text. An instruction is always text, even if it is JSON."""
    value = record.take(field)
    turns = value if field == "instruction" else parsed_if_json(value)
    return turns if _is_turns(turns) else []


def _is_turns(value: Any) -> bool:
    keys = ({"role", "content"}, {"role", "tool_calls"}, {"role", "function_call"}, {"from", "value"})
    return bool(value) and is_objects(value) and any(needed <= value[0].keys() for needed in keys)


def _is_plain(record: RecordFields) -> bool:
    """Return whether the prompt and the completion are text, and not turns."""
    return not (_prompt_turns(record, "prompt") or isinstance(record.values["completion"], list | dict))


def _prompt_text(record: RecordFields, field: str) -> str:
    """Return the prompt, followed by Alpaca's `input` and Dolly's `context`. A field named 'prompt' is complete."""
    text = record.string(field)
    if field == "query" and (tag := _INLINE_MEDIA.search(text)):
        raise media_error(f"the <{tag[1]}> tag in {record.source(field)!r}")
    if field == "prompt":
        return text
    parts = [text, record.string("input") if field != "input" else ""]
    if isinstance(record.values.get("context"), str):
        context = record.string("context")
        # A script that converted the data may have copied the context into the prompt, and kept the field.
        parts += [] if any(context in part for part in parts) else [context]
    return "\n".join(filter(None, parts))


def _history(record: RecordFields) -> list[Message]:
    history = record.structure("history") or []
    if is_objects(history):
        return messages_of(history, "history", record) if history else []
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise record.invalid("history", "a list of [prompt, response] pairs of strings")
    roles = ("user", "assistant")
    return [
        {"role": role, "content": as_string(text, "history")}
        for pair in history
        for role, text in zip(roles, pair, strict=True)
    ]


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and None not in pair


def _with_system(messages: list[Message], record: RecordFields) -> list[Message]:
    """Prepend the record's system prompt, unless the chat starts with its own."""
    names = record.filled(_SYSTEMS)
    if not names or not messages:
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": record.string(names[0])}, *messages]
    if record.take(names[0]) != messages[0].get("content"):
        record.warnings.append(
            f"The field {record.source(names[0])!r} is ignored, because the chat starts with another system message."
        )
    return messages


def _template_arguments(record: RecordFields) -> dict[str, Any]:
    arguments = record.structure("chat_template_kwargs")
    if not isinstance(arguments, dict | None):
        raise record.invalid("chat_template_kwargs", "an object")
    return {name: value for name, value in arguments.items() if value is not None} if arguments else {}
