"""Convert the turns of a chat, as other projects store them, to the messages that a chat template expects.

A converted message has one of OpenAI's roles, a string as its content if it has any, `tool_calls` in OpenAI's shape,
`"loss": False` if it is an untrained response, and `TURN_WEIGHT` if it has a weight other than 0 and 1. ChatGLM3's
roles and fields pass through unchanged.
"""

from collections.abc import Iterator
from typing import Any

from xsp.data.formats.record_fields import (
    RecordFields,
    as_boolean,
    as_string,
    is_empty,
    is_objects,
    preview,
    renamed,
    to_json,
)
from xsp.data.formats.tool_calls import text_and_calls, tool_calls
from xsp.data.formats.unsupported import MEDIA, media_error
from xsp.errors import InputError, unknown

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "tool_call", "pretrain")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "function-call"), "tool_call"),
    **dict.fromkeys(("function", "function_response", "function-response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("observation", "observations"), "tool"),
}
_QUESTIONS, _ANSWERS = ("input", "human", "user"), ("output", "assistant", "gpt", "bot")
"""The keys of a turn that holds a whole exchange, as in XTuner's and ms-swift's `conversation`."""
TURN_WEIGHT = "loss_weight"
_NUMERIC = ("weight", "loss_scale", TURN_WEIGHT)
_WEIGHTS = ("loss", *_NUMERIC, "loss_mask", "output_with_loss", "train")
_PASSED = frozenset(
    (
        *("role", "content", "name", "tool_calls", "tool_call_id", "tool_plan", "tool_responses"),
        *("reasoning_content", "reasoning", "thinking", "metadata", "parameters", "observation", "tools"),
    )
)
"""The keys that chat templates or ChatGLM3's format use."""
TURN_KEYS = _PASSED.union(_WEIGHTS, _QUESTIONS, _ANSWERS, ("from", "value", "system", "function_call", "refusal"))

_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text", "refusal"), ("reasoning", "thinking")
_MEDIA_PARTS = (*MEDIA, "image_url", "video_url", "audio_url", "input_image", "input_audio", "input_video")
_PARTS = (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call", "tool_use", "tool_result")

_PROMPT_WEIGHT = (
    "A message that is not the assistant's is marked for the loss, but it is trained only with data.train_on=all."
)
_TAGGED_RESULT = "A tool's result is already inside <tool_response> tags, which the chat template may add again."


class TurnError(InputError):
    """An error in one turn of a chat. Its message starts with the turn's number."""


def messages_of(turns: list[dict[str, Any]], field: str, record: RecordFields) -> list[Message]:
    """Convert the turns that the record has in `field`."""
    converter = _Converter(record, record.source(field))
    for number, turn in enumerate(turns, 1):
        try:
            converter.add(turn)
        except InputError as error:
            where = "" if field == "messages" else f" of {converter.field!r}"
            raise TurnError(f"message {number}{where}: {error}") from None
    return converter.messages


def is_generated(message: Message) -> bool:
    """Return whether the model writes the message. In ChatGLM3's format, a tool message includes the model's call."""
    return message["role"] == "assistant" or "parameters" in message


class _Converter:
    """Builds the messages of a chat turn by turn. A turn may become several messages, or join the previous one."""

    def __init__(self, record: RecordFields, field: str) -> None:
        self.messages: list[Message] = []
        self.field, self._record, prefix = field, record, f"{field}."
        self._columns = {old.removeprefix(prefix): new for old, new in record.columns.items() if old.startswith(prefix)}

    def add(self, stored: dict[str, Any]) -> None:
        turn = renamed(stored, self._columns)
        if "role" in turn or "from" in turn:
            self._add_message(turn)
        else:
            self._add_exchange(turn)

    def _add_exchange(self, turn: dict[str, Any]) -> None:
        question, answer = (next((key for key in keys if key in turn), None) for keys in (_QUESTIONS, _ANSWERS))
        if question is None and answer is None:
            raise InputError(f"'role' is missing. data.columns can rename a turn's key: {{{self.field}.KEY: role}}.")
        if as_boolean(turn.pop("need_eos_token", True)) is False:
            raise InputError("'need_eos_token' is false, but the chat template ends every response.")
        if system := as_string(turn.pop("system", None), "system"):
            self.messages.append({"role": "system", "content": system})
        self._add_message({"role": "user", "content": turn.pop(question) if question else ""})
        if answer:
            self._add_message({"role": "assistant", "content": turn.pop(answer)} | turn)
        else:
            self._check_keys(turn)

    def _add_message(self, turn: dict[str, Any]) -> None:
        if "role" not in turn and turn.keys().isdisjoint(("value", "content", "tool_calls", "function_call")):
            raise InputError("'value' is missing.")
        role = turn["role"] = self._take_role(turn)
        if "content" not in turn and (key := next((key for key in ("value", "refusal") if key in turn), None)):
            turn["content"] = turn.pop(key)
        if not _PASSED.issuperset(turn):
            if not is_empty(call := turn.pop("function_call", None)):
                turn["tool_calls"] = turn.get("tool_calls") or call
            weights = {key: turn.pop(key) for key in _WEIGHTS if key in turn}
            self._check_keys(turn)
            if weights:
                self._apply_weights(turn, weights)
        if role == "tool_call":
            self._add_calls(turn)
            return
        if is_empty(turn.get("tool_calls")):
            turn.pop("tool_calls", None)
        else:
            turn["tool_calls"] = tool_calls(turn["tool_calls"], "tool_calls", self._record)
        self.messages += [turn] if isinstance(turn.get("content", ""), str) else self._flattened(turn)
        if role == "tool" and turn.get("content", "").startswith("<tool_response>"):
            self._record.warnings.append(_TAGGED_RESULT)

    def _take_role(self, turn: dict[str, Any]) -> str:
        """Return the turn's role, and remove the keys that only ShareGPT's format has."""
        if "role" not in turn:
            if (speaker := as_string(turn.pop("from"), "from")) not in _ROLES:
                raise unknown("speaker", speaker, _ROLES)
            # In ShareGPT's turns these keys are annotations. In a message they would change the chat's tokens.
            for key in ("metadata", "parameters", "observation", "tools", *["name"] * (_ROLES[speaker] != "tool")):
                if not is_empty(turn.pop(key, None)):
                    self._record.unused_in_turns.append(f"{self.field}.{key}")
            return _ROLES[speaker]
        role = as_string(turn["role"], "role")
        # ChatGLM3 has its own 'observation' role, and no tool_calls. The model's chat format checks unknown roles.
        if role == "observation" and not any("tool_calls" in message for message in self.messages):
            return role
        return _ROLES.get(role, role)

    def _check_keys(self, turn: dict[str, Any]) -> None:
        """Report the keys that chat templates do not use. They stay in the message, for a template that does."""
        for key, value in turn.items():
            if key not in _PASSED and not is_empty(value):
                if key in MEDIA:
                    raise media_error(repr(key), f"data.columns.{self.field}.{key}=null")
                self._record.unused_in_turns.append(f"{self.field}.{key}")

    def _apply_weights(self, turn: dict[str, Any], weights: dict[str, Any]) -> None:
        flags = {key: as_boolean(value) for key, value in weights.items()}
        if not (is_generated(turn) or turn["role"] in ("tool_call", "pretrain")):
            if False not in flags.values():
                self._record.warnings.append(_PROMPT_WEIGHT)
        elif False in flags.values():
            turn["loss"] = False
        else:
            for key in (key for key, flag in flags.items() if flag is None):
                if key not in _NUMERIC or type(weights[key]) not in (int, float) or not 0 < weights[key] < 1e30:
                    raise InputError(
                        f"{key!r} must be true or false, or {'a number from 0 up' if key in _NUMERIC else '1 or 0'}, "
                        f"but it is {preview(weights[key])}. To ignore it, set data.columns.{self.field}.{key}=null."
                    )
                turn[TURN_WEIGHT] = turn.get(TURN_WEIGHT, 1.0) * weights[key]

    def _add_calls(self, turn: dict[str, Any]) -> None:
        """Add a turn that consists of tool calls. It joins the assistant's text or calls that directly precede it."""
        text, calls = text_and_calls(turn.pop("content", None), "content", self._record)
        turn["role"] = "assistant"
        if not self.messages or (last := self.messages[-1])["role"] != "assistant":
            self.messages.append(turn | {"content": text} | ({"tool_calls": calls} if calls else {}))
            return
        # As in ms-swift, the first of several calls decides whether they are trained.
        own, earlier = (0.0 if "loss" in each else each.get(TURN_WEIGHT, 1.0) for each in (turn, last))
        if own != earlier and (own != 1 or "tool_calls" not in last):
            raise InputError(
                "the tool call and the message before it form one response, but 'loss' or a weight applies to only one "
                "of them. xsp trains or masks a response as a whole."
            )
        calls = last.get("tool_calls", []) + calls
        self.messages[-1] = turn | last | {"content": last.get("content", "") + text}
        if calls:
            self.messages[-1]["tool_calls"] = calls

    def _flattened(self, message: Message) -> Iterator[Message]:
        """Replace content that is not a string. Each of Anthropic's tool results becomes a message before this one."""
        content = message["content"]
        if message["role"] == "tool" and not _is_parts(content):
            message["content"] = to_json(content)
        elif not isinstance(content, list | dict):
            message["content"] = as_string(content, "content")
        else:
            message["content"], parts = "", content if isinstance(content, list) else [content]
            results = [result for part in parts if (result := self._add_part(message, part))]
            yield from results
            if results and not message["content"]:
                return
        yield message

    def _add_part(self, message: Message, part: Any) -> Message | None:
        """Add a content part to the message. If the part is a tool's result, return it as a message of its own."""
        part = part if isinstance(part, dict) else {"type": "text", "text": part}
        kind = part.get("type") or next((key for key in ("text", *_MEDIA_PARTS) if part.get(key) is not None), None)
        if kind in _MEDIA_PARTS:
            raise media_error(f"the content part {kind!r}")
        if kind not in _PARTS:
            raise InputError(f"'content' must be a string or a list of text parts, but it has {preview(part)}.")
        if masks := [key for key in _WEIGHTS if part.get(key) is not None and not as_boolean(part[key])]:
            raise InputError(f"a content part has {masks[0]!r}, but xsp trains or masks a response as a whole.")
        if kind == "tool_result":
            identity = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            result = {"role": "tool", "content": part.get("content") or ""} | identity
            return result if isinstance(result["content"], str) else [*self._flattened(result)][-1]
        if kind in ("tool_call", "tool_use"):
            calls = tool_calls(part.get("value") or part, "tool_call", self._record)
            message["tool_calls"] = message.get("tool_calls", []) + calls
            return None
        text = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None)
        if not isinstance(text, str):
            raise InputError(f"'content' must be a string or a list of text parts, but {preview(part)} has no text.")
        key = "content" if kind in _TEXT_PARTS else "reasoning_content"
        message[key] = as_string(message.get(key), key) + text
        return None


def _is_parts(content: Any) -> bool:
    """Return whether a tool's result is a list of content parts, and not data that the tool returned."""
    return (
        content != []
        and is_objects(content)
        and all(part.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS) for part in content)
    )
