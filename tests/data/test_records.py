"""Which format a record has, what it is converted to, and which records are rejected."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xsp.data.formats.messages import TURN_KEYS
from xsp.data.formats.records import FIELDS, UNREAD, RecordLocation, examples_of, fields_read
from xsp.data.formats.unsupported import UNSUPPORTED_FIELDS
from xsp.errors import InputError
from xsp.tokenizer.chat_template import Chat

S, Q, A = ({"role": role, "content": text} for role, text in [("system", "s"), ("user", "q"), ("assistant", "a")])
MASKED = A | {"loss": False}
FUNCTION = {"name": "tide", "arguments": {"port": "Wick"}}
CALL = {"type": "function", "function": FUNCTION}
CALLS = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CALL_TURN = {"role": "tool_call", "content": json.dumps(FUNCTION)}
RESULT = {"role": "tool", "content": "14:05"}


def read(record, columns=None):
    stored = copy.deepcopy(record)
    (example,) = examples_of("data.jsonl", [(RecordLocation(3), record)], columns or {})
    assert repr(record) == repr(stored)
    return example


def spoken(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def parts(*pairs):
    return [{"type": kind, "value": value} for kind, value in pairs]


def asked(content):
    return [Q | {"content": content}, A]


CHATS = [
    ({"conversations": [Q, A]}, [Q, A]),
    ({"dialogs": [Q, A]}, [Q, A]),
    ({"messages": spoken(("human", "q"), ("bot", "a"))}, [Q, A]),
    ({"system": "s", "conversations": spoken(("human", "q"), ("gpt", "a")), "tools": ""}, [S, Q, A]),
    ({"system": "s", "messages": [S, Q, A], "tools": "[]", "images": []}, [S, Q, A]),
    ({"system": "s", "conversation": [{"human": "q", "assistant": "a"}] * 2}, [S, Q, A, Q, A]),
    ({"conversation": [{"input": "q", "output": "a", "output_with_loss": False}, {"input": "q"}]}, [Q, MASKED, Q]),
    ({"system": "s", "history": [["q", "a"]], "instruction": "q", "input": "", "output": "a"}, [S, Q, A, Q, A]),
    ({"history": [Q, A], "query": "q", "response": "a"}, [Q, A, Q, A]),
    ({"system_prompt": "s", "question": "q", "response": "a"}, [S, Q, A]),
    ({"problem": "q", "solution": "a"}, [Q, A]),
    ({"instruction": None, "input": "q", "output": "a", "text": None}, [Q, A]),
    ({"instruction": "q", "input": float("nan"), "output": "a"}, [Q, A]),
    ({"instruction": "do", "input": "this", "context": "here", "output": "a"}, asked("do\nthis\nhere")),
    ({"instruction": "Read this. Why?", "context": "Read this.", "output": "a"}, asked("Read this. Why?")),
    ({"instruction": json.dumps([Q]), "output": "a"}, asked(json.dumps([Q]))),
    ({"question": "q", "answer": 0.5}, [Q, A | {"content": "0.5"}]),
    ({"prompt": [S, Q, A, Q], "completion": [CALLS, RESULT, A]}, [S, Q, MASKED, Q, CALLS, RESULT, A]),
    ({"prompt": [Q], "completion": "a"}, [Q, A]),
    ({"prompt": [Q], "completion": [S, Q, A]}, [S, Q, A]),
    ({"prompt": [Q, A, Q], "completion": [Q, A, Q, A]}, [Q, MASKED, Q, A]),
    ({"instruction": "", "question": "q", "output": "", "response": "a"}, [Q, A]),
    ({"messages": [Q, A | {"train": False}]}, [Q, MASKED]),
    ({"text": " ", "query": "q", "response": "a"}, [Q, A]),
    ({"messages": [Q | {"content": [{"type": "text", "text": "b"}, "c"]}, A]}, asked("bc")),
    ({"messages": [Q, {"role": "assistant", "content": None, "refusal": "a", "tool_calls": []}]}, [Q, A]),
    ({"messages": [Q | {"loss_weight": 0.0}, A | {"loss_scale": 1.0, "loss": True}]}, [Q, A]),
    *(({"messages": [Q, A | {key: 0}]}, [Q, MASKED]) for key in ("weight", "loss_scale", "loss_weight", "loss_mask")),
    ({"messages": [Q, A | {"loss": "false", "loss_scale": 2}]}, [Q, MASKED]),
    ({"conversations": [{"from": "gpt", "value": "a", "weight": 0}]}, [MASKED]),
    ({"messages": [CALLS | {"tool_calls": [FUNCTION]}]}, [CALLS]),
    (
        {"messages": [CALLS | {"tool_calls": [CALL | {"function": {"name": "now", "arguments": ""}}]}]},
        [CALLS | {"tool_calls": [CALL | {"function": {"name": "now", "arguments": {}}}]}],
    ),
    (
        {"messages": [A | {"function_call": FUNCTION}, RESULT | {"role": "function", "name": "tide"}]},
        [A | {"tool_calls": [CALL]}, RESULT | {"name": "tide"}],
    ),
    ({"messages": [Q, A, CALL_TURN, CALL_TURN]}, [Q, A | {"tool_calls": [CALL, CALL]}]),
    ({"messages": [CALL_TURN | {"loss": False}, CALL_TURN]}, [CALLS | {"loss": False, "tool_calls": [CALL, CALL]}]),
    ({"messages": [CALL_TURN, RESULT | {"role": "observation"}]}, [CALLS, RESULT]),
    ({"messages": [RESULT | {"content": [{"type": "fog"}]}]}, [RESULT | {"content": '[{"type": "fog"}]'}]),
    (
        {"conversations": spoken(("function_call", f"<think>t</think>\n{json.dumps([FUNCTION] * 2)}"))},
        [CALLS | {"content": "<think>t</think>", "tool_calls": [CALL, CALL]}],
    ),
    (
        {"conversations": spoken(("function_call", f"a\n<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"))},
        [CALLS | A],
    ),
    (
        {"messages": [A | {"content": parts(("reasoning", "t"), ("text", "a"), ("tool_call", json.dumps(FUNCTION)))}]},
        [CALLS | A | {"reasoning_content": "t"}],
    ),
    (
        {
            "messages": [
                A | {"content": [{"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Wick"}}]},
                Q | {"content": [{"type": "tool_result", "tool_use_id": "c1", "content": parts(("text", "14:05"))}]},
            ]
        },
        [CALLS | {"tool_calls": [CALL | {"id": "c1"}]}, RESULT | {"tool_call_id": "c1"}],
    ),
]


@pytest.mark.parametrize(("record", "messages"), CHATS)
def test_a_chat_is_converted_without_a_warning_and_the_same_from_csv_cells(record, messages):
    cells = {name: json.dumps(value) if isinstance(value, list) else value or None for name, value in record.items()}
    for example in (read(record), read(cells)):
        assert (example.content, example.warnings, example.unused) == (Chat(messages), [], [])


def test_annotations_of_a_sharegpt_turn_are_listed_and_do_not_reach_the_template():
    example = read({"conversations": [{"from": "human", "value": "q", "name": "Ada", "metadata": {"id": 1}}]})
    assert (example.content, example.unused) == (Chat([Q]), ["conversations.metadata", "conversations.name"])


def test_chatglm3s_messages_and_a_list_of_tools_are_unchanged():
    tools = [{"name": "tide"}]
    messages = [
        S | {"tools": tools},
        A | {"metadata": "tide"},
        {"role": "observation", "content": "14:05"},
        {"role": "tool", "name": "tide", "parameters": {}, "observation": [1], "loss": False},
    ]
    example = read({"conversations": messages, "tools": tools})
    assert (example.content, example.unused) == (Chat(messages, tools), [])


@pytest.mark.parametrize("tools", [{"functions": [{"name": "tide"}]}, {"tools": '[{"name": "tide"}]'}])
def test_bare_functions_are_wrapped_as_tools(tools):
    assert read({"messages": [Q]} | tools).content.tools == [{"type": "function", "function": {"name": "tide"}}]


@pytest.mark.parametrize("arguments", [{"enable_thinking": False, "effort": None}, '{"enable_thinking": false}'])
def test_template_arguments_reach_the_chat(arguments):
    chat = read({"messages": [Q], "chat_template_kwargs": arguments}).content
    assert chat.template_arguments == {"enable_thinking": False}


def test_only_a_prompt_and_a_completion_that_are_text_can_do_without_a_template():
    plain = {"prompt": "q", "completion": "a"}
    others = [
        plain | {"system": "s"},
        plain | {"prompt": [Q]},
        plain | {"completion": [A]},
        {"query": "q", "output": 1},
    ]
    assert read(plain).content == Chat([Q, A], is_completion=True)
    assert [read(record).content.is_completion for record in others] == [False] * 4


@pytest.mark.parametrize(
    "record",
    [
        {"text": "t", "messages": [], "images": "[]"},
        {"response": "t"},
        {"content": "t"},
        {"messages": [{"role": "pretrain", "content": "t"}]},
        {"conversation": [{"system": "", "input": "", "output": "t"}]},
    ],
)
def test_pretraining_records_are_plain_text(record):
    example = read(record)
    assert (example.content, example.warnings, example.unused) == ("t", [], [])


@pytest.mark.parametrize(
    ("record", "content", "warning"),
    [
        ({"system": "other", "messages": [S, Q]}, Chat([S, Q]), "'system' is ignored"),
        ({"messages": [Q | {"loss": True}, A]}, Chat([Q, A]), "only with data.train_on=all"),
        ({"text": "t", "answer": "a"}, "t", "both 'text' and 'answer'"),
        ({"text": None, "id": 1}, "", "skipped, because 'text' is null or an empty cell"),
        ({"instruction": "q", "output": None}, "", "skipped, because 'output' is null"),
        ({"query": None, "response": "a"}, "", "skipped, because 'query' is null"),
        ({"messages": [RESULT | {"content": "<tool_response>1</tool_response>"}]}, None, "may add again"),
        ({"messages": [CALLS | {"tool_calls": [CALL | {"function": FUNCTION | {"arguments": "{"}}]}]}, None, "JSON"),
    ],
)
def test_what_is_not_used_as_it_was_written_gets_a_warning(record, content, warning):
    example = read(record)
    assert example.content == (Chat(record["messages"]) if content is None else content)
    (text,) = example.warnings
    assert warning in text


@pytest.mark.parametrize(
    ("record", "unused"),
    [
        ({"text": "t", "label": 0, "id": UNREAD, "url": None, "tags": [], "system": "s"}, ["label", "id", "system"]),
        ({"text": "t", "image_url": "front-page.png"}, ["image_url"]),
        ({"input_ids": [1, 2], "text": "t", "label": False}, ["text", "label"]),
        ({"messages": [Q | {"lang": "en", "note": ""}, A], "history": [["q", "a"]]}, ["history", "messages.lang"]),
        ({"messages": [Q, A], "label": "math", "rejected": False}, ["label", "rejected"]),
        ({"messages": [Q, A], "label": True}, ["label"]),
        ({"messages": [Q, A], "chosen": [Q, A], "rejected": [Q, A]}, ["chosen", "rejected"]),
        ({"instruction": "q", "output": "a", "response": "b", "context": ["c"]}, ["response", "context"]),
    ],
)
def test_other_fields_that_have_a_value_are_listed(record, unused):
    assert read(record).unused == unused


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({}, "a record needs 'text', 'messages'.* has no field"),
        ({"body": "t", "id": None}, "a record needs .* has 'body'. data.columns renames"),
        ({"response": "a", "ask": "q"}, "a record needs .* has 'response', 'ask'"),
        (Q, "this record is one message"),
        ({"instruction": "q"}, "'instruction' needs 'output'.*data.columns"),
        ({"prompt": [Q]}, "reinforcement learning"),
        ({"problem": "q", "solution": "a", "answer": "b"}, "either 'answer' or 'solution' .*columns.solution=response"),
        ({"text": 1}, "'text' must be a string, not 1"),
        ({"text": "\ud83d"}, "'text' contains .*unpaired UTF-16 surrogate"),
        ({"query": "\ud83d", "response": "a"}, "unpaired UTF-16 surrogate"),
        ({"messages": [A], "tools": '["\\ud83d"]'}, "'tools' contains .*unpaired UTF-16 surrogate"),
        ({"text": "t", "labels": [1]}, "'labels' can only be used with 'input_ids', not with 'text'"),
        ({"messages": [A], "loss_mask": [1]}, "'loss_mask' can only be used with 'input_ids'"),
        ({"instruction": "q", "output": True}, "'output' must be a string, not true"),
        ({"question": "q", "answers": ["a", "b"]}, "'answers' must be a string"),
        ({"instruction": "q", "output": "a", "history": ["c"]}, "'history' must be a list of .prompt, response. pairs"),
        ({"messages": str([A])}, "'messages' is a string that is not valid JSON .*double quotes"),
        ({"messages": "[" * 100_000}, "nests too deeply"),
        ({"messages": [["user", "q"]]}, "'messages' must be a list of objects"),
        ({"messages": [A], "tools": {"name": "tide"}}, "'tools' must be a list"),
        ({"messages": [A], "chat_template_kwargs": [1]}, "'chat_template_kwargs' must be an object"),
        ({"messages": [Q, {"speaker": "user"}]}, "message 2: 'role' is missing"),
        ({"conversations": spoken(("robot", ""))}, "message 1 of 'conversations': Unknown speaker 'robot'"),
        ({"conversations": [{"from": "gpt"}]}, "message 1 of 'conversations': 'value' is missing"),
        ({"messages": [Q | {"content": [{"type": "text"}]}]}, "'content' must be a string .* has no text"),
        ({"messages": [Q | {"content": [{"type": "file"}]}]}, "'content' must be a string .*file"),
        ({"messages": [CALL_TURN | {"content": "tide(Wick)"}]}, "'content' must be a JSON object with 'name'"),
        ({"messages": [A | {"tool_calls": [{"type": "custom"}]}]}, "a tool call needs the 'name'"),
        ({"messages": [A | {"loss_scale": -2.0}]}, "'loss_scale' must be .*data.columns.messages.loss_scale=null"),
        ({"conversations": [{"from": "gpt", "value": "a", "train": 0.5}]}, "or 1 or 0, but it is 0.5"),
        ({"messages": [A, CALL_TURN | {"loss": False}]}, "message 2: .*applies to only one"),
        ({"messages": [MASKED, CALL_TURN]}, "message 2: .*applies to only one"),
        ({"messages": [Q, A | {"role": "pretrain"}]}, "'pretrain' is plain text"),
        ({"conversation": [{"input": "q", "output": "a", "need_eos_token": False}]}, "'need_eos_token' is false"),
        ({"prompt": "q", "chosen": "1", "rejected": "0"}, "'chosen' and 'rejected' is preference data for .*dpo"),
        ({"messages": [Q, A], "rejected_response": "b"}, "'rejected_response' is preference data for .*dpo"),
        ({"chosen_messages": [A], "rejected_messages": [A]}, "'chosen_messages' and 'rejected_messages' is pref"),
        ({"input": {"messages": [Q]}, "preferred_output": [A]}, "'preferred_output' is preference data"),
        ({"messages": [Q], "positive_messages": [[A]]}, "'positive_messages' is data for an embedding model"),
        ({"prompt": "q", "completion": "a", "label": "False"}, "'label' is false or 0. In KTO's data"),
        ({"text": "t", "messages": [Q, A], "label": 0}, "'label' is false or 0. In KTO's data"),
        ({"instruction": "q", "output": "a", "kto_tag": False}, "'kto_tag' is false or 0. In KTO's data"),
        ({"messages": [Q], "label": 0}, "'label' and no response is data for classification or regression"),
        ({"prompt": "q", "completions": ["a"], "labels": [True]}, "'labels' is stepwise .* process reward model"),
        ({"input_ids": [1, 2], "shift_labels": [2, -100]}, "cannot use 'shift_labels'"),
        ({"text": "t", "audio": {"path": "a.wav"}}, "only on text, and 'audio' .*data.columns.audio=null"),
        ({"messages": [Q, A], "videos": '["a.mp4"]'}, "only on text, and 'videos'"),
        ({"messages": [Q | {"images": ["a.png"]}]}, "message 1: .*only on text, and 'images'"),
        ({"messages": [Q | {"content": parts(("image_url", "a.png"))}]}, "only on text, .*part 'image_url'"),
        ({"messages": [RESULT | {"content": [{"type": "image"}]}]}, "only on text, .*part 'image'"),
        ({"query": "<img>a.png</img>q", "response": "a"}, "only on text, and the <img> tag in 'query'"),
    ],
)
def test_a_record_is_rejected_with_its_line_and_the_cause(record, message):
    with pytest.raises(InputError, match=rf"^data\.jsonl, line 3[:,] .*{message}"):
        read(record)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"ask": "q", "reply": "a", "id": UNREAD}, {"ask": "query", "reply": "output", "id": None}),
        ({"query": "a", "response": "q"}, {"query": "response", "response": "query"}),
        ({"text": "q", "output": "a", "input": None}, {"text": "input"}),
        ({"problem": "q", "solution": "a", "answer": ""}, {"solution": "response"}),
        ({"messages": [Q, A], "label": False, "images": UNREAD}, {"label": None, "images": None}),
        (
            {"conversations": spoken(("human", "q")), "chosen": spoken(("gpt", "a"))[0], "rejected": "b"},
            {"conversations": "prompt", "chosen": "completion", "rejected": None},
        ),
        (
            {"log": [{"who": "user", "said": "q"}, {"who": "bot", "said": "a", "weight": 3}]},
            {"log": "messages", "log.who": "role", "log.said": "content", "log.weight": None},
        ),
    ],
)
def test_columns_rename_and_ignore_fields(record, columns):
    example = read(record, columns)
    assert (example.content, example.warnings, example.unused) == (Chat([Q, A]), [], [])
    assert {name for name, value in record.items() if value is not UNREAD} - fields_read(columns) <= set(columns)


@pytest.mark.parametrize(
    ("record", "columns", "message"),
    [
        ({}, {"ask": "promt"}, "^data.columns.ask: Unknown field 'promt'. Did you mean 'prompt'"),
        ({}, {"prompt": "ask"}, "The file's name comes first, as in {ask: prompt}"),
        ({"body": "t", "text": "u"}, {"body": "text"}, "line 3: with data.columns, both 'body' and 'text' become"),
        ({"text": "t"}, {"text": None}, "a record needs .* has no field after data.columns"),
        ({"body": "t"}, {"bdy": "text"}, "has 'body' after data.columns, which also maps 'bdy', but the record has no"),
        ({"body": 1}, {"body": "text"}, "'body' must be a string"),
    ],
)
def test_a_wrong_mapping_is_explained(record, columns, message):
    with pytest.raises(InputError, match=message):
        read(record, columns)


def test_a_reader_may_skip_ignored_and_unknown_fields_but_not_renamed_ones():
    wanted = fields_read({"ask": "prompt", "images": None})
    assert [name in wanted for name in ("ask", "text", "chosen", "images", "id")] == [True, True, True, False, False]
    assert read({"text": "t", "ask": "q"}, {"ask": "prompt"}).unused == ["ask"]


WORDS = st.sampled_from(["", "a", "[1]", "{}", "user", "assistant", "tool", "tool_call", "text", "tool_result"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 0.5, [1, 2], [0, 1], Q, A, CALL, CALL_TURN, RESULT]) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(sorted({*TURN_KEYS, "type"})), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    record=st.sampled_from([*(record for record, _ in CHATS), {"input_ids": [1, 2]}]),
    changes=st.dictionaries(st.sampled_from(sorted(FIELDS | UNSUPPORTED_FIELDS)), VALUES, max_size=2),
    turn=st.dictionaries(st.sampled_from(sorted(TURN_KEYS)), VALUES, max_size=2),
)
def test_a_field_of_any_type_is_read_or_rejected_and_never_crashes(record, changes, turn):
    record = record | changes
    if isinstance(turns := record.get("messages"), list) and turns and isinstance(turns[-1], dict):
        record["messages"] = [*turns[:-1], turns[-1] | turn]
    try:
        examples = list(examples_of("data.jsonl", [(RecordLocation(1), record)], {}))
    except InputError as error:
        assert str(error).startswith("data.jsonl, line 1")  # noqa: PT017
    else:
        chats = [example.content for example in examples if isinstance(example.content, Chat)]
        assert all(isinstance(message.get("content", ""), str) for chat in chats for message in chat.messages)


def test_a_completion_that_repeats_a_text_prompt_has_it_once():
    record = {"prompt": "q", "chosen": [Q, A], "rejected": [Q, A | {"content": "b"}]}
    assert read(record, {"chosen": "completion", "rejected": None}).content.messages == [Q, A]


def test_nan_is_never_text():
    assert "content" not in read({"messages": [Q, A | {"content": float("nan")}]}).content.messages[1]
    for record in (
        {"conversations": spoken(("gpt", float("nan")))},
        {"query": "q", "response": "a", "history": [["q", float("nan")]]},
    ):
        with pytest.raises(InputError, match=r"'value' is missing|must be a string, not NaN"):
            read(record)


def test_a_mask_on_a_content_part_is_rejected():
    with pytest.raises(InputError, match="a content part has 'weight'"):
        read({"messages": [Q, A | {"content": [{"type": "text", "text": "a", "weight": 0}]}]})


def test_the_class_number_of_an_alpaca_record_is_not_ktos_label():
    assert read({"instruction": "q", "output": "a", "label": 0}).unused == ["label"]
    with pytest.raises(InputError, match="KTO"):
        read({"instruction": "q", "output": "a", "label": False})


def test_a_misspelt_column_does_not_silently_select_another_field():
    (warning,) = read({"text": "title", "article": "body"}, {"artcle": "text"}).warnings
    assert warning.startswith("data.columns maps 'artcle' to 'text', but the record has no such field")
