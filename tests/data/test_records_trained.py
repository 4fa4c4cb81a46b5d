"""From a file of other projects' records to targets, compared with transformers' `apply_chat_template`."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support.byte_tokenizer import byte_tokenizer
from xsp.config.schema import DataConfig
from xsp.data.prepare import prepare
from xsp.errors import InputError
from xsp.hub.source import locate

# transformers finds the responses from the generation blocks. xsp gets the template without them.
TEMPLATE = r"""
{%- if tools %}{{ 'Tools: ' ~ tools | tojson }}{% endif %}
{%- for m in messages %}
    {{- '<start>' ~ m.role ~ '\n' }}
    {%- if m.role == 'assistant' %}
        {%- generation %}
        {{- m.content or '' }}
        {%- for call in m.tool_calls or [] %}{{ call.function.name ~ ARGUMENTS }}{% endfor %}
        {{- '<end>' }}
        {%- endgeneration %}
    {%- else %}{{ m.content ~ '<end>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"""
ESCAPING = TEMPLATE.replace("ARGUMENTS", "call.function.arguments | tojson")
ITERATING = TEMPLATE.replace("ARGUMENTS", "call.function.arguments.items() | map('join', '=') | join(',')")


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def calling(arguments, content=""):
    call = {"type": "function", "function": {"name": "lock", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


ASK, REPLY = "Is the lock open?", "Until dusk."
QUESTION, ANSWER = CHAT = turns(ASK, REPLY)
SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": '{"open": true}'}
FUNCTION = {"name": "lock", "parameters": {"type": "object", "properties": {"canal": {"type": "string"}}}}
TOOLS, ARGUMENTS = [{"type": "function", "function": FUNCTION}], {"canal": "运河", "gate": 2}
AGENT = [QUESTION, calling(ARGUMENTS), RESULT, ANSWER]
CALL_TEXT = json.dumps({"name": "lock", "arguments": ARGUMENTS})


@pytest.fixture
def model(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<start>", "<end>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.fixture
def trained(model):
    """Return the ids and the targets of each document, and the warnings."""

    def run(*records, template=ESCAPING, **settings):
        unmarked = template.replace("{%- generation %}", "").replace("{%- endgeneration %}", "")
        (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": unmarked}))
        (model / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        data = DataConfig(path=model / "data.jsonl", shuffle=False, packing="none", **settings)
        result = prepare(data, vocabulary=258, tokenizer=locate(str(model)).hf_tokenizer, seed=0)
        packs = [(pack.input_ids.tolist(), pack.targets[pack.targets != -100].tolist()) for pack in result.dataset]
        return packs, result.warnings

    return run


@pytest.fixture
def reference(model):
    """Return transformers' ids and targets for a text or a chat."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json"))

    def encode(content, tools=None, template=ESCAPING):
        if isinstance(content, str):
            ids = tokenizer.encode(f"{content}<end>")
            return ids, ids[1:]
        found = tokenizer.apply_chat_template(
            content, tools=tools, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
        )
        ids = found["input_ids"]
        return ids, [token for token, wanted in zip(ids, found["assistant_masks"], strict=True) if wanted]

    return encode


def spoken(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


CASES = {
    "dolly": ({"instruction": "When?", "context": "In 1790.", "response": "1790"}, turns("When?\nIn 1790.", "1790")),
    "context": ({"instruction": "When?", "context": "In 1790.", "output": "1790"}, turns("When?\nIn 1790.", "1790")),
    "number": ({"instruction": "6*7", "output": 42}, turns("6*7", "42")),
    "xtuner": ({"conversation": [{"system": "Be brief.", "input": ASK, "output": REPLY}]}, [SYSTEM, *CHAT]),
    "trl": ({"prompt": ASK, "completion": REPLY}, CHAT),
    "swift": ({"query": ASK, "response": REPLY, "history": [["Hi", "Hello"]]}, turns("Hi", "Hello", ASK, REPLY)),
    "empty-text": ({"text": "", "messages": CHAT}, CHAT),
    "parts": ({"messages": [QUESTION | {"content": [{"type": "text", "text": ASK}]}, ANSWER]}, CHAT),
    "developer": ({"messages": [SYSTEM | {"role": "developer"}, *CHAT]}, [SYSTEM, *CHAT]),
}
AGENTS = {
    "openai": {"tools": TOOLS, "messages": [QUESTION, calling(json.dumps(ARGUMENTS), None), RESULT, ANSWER]},
    "openai-legacy": {
        "functions": [FUNCTION],
        "messages": [
            QUESTION,
            {"role": "assistant", "function_call": {"name": "lock", "arguments": json.dumps(ARGUMENTS)}},
            RESULT | {"role": "function", "name": "lock"},
            ANSWER,
        ],
    },
    "sharegpt": {
        "tools": json.dumps([FUNCTION]),
        "conversations": spoken(
            ("human", ASK), ("function_call", CALL_TEXT), ("observation", RESULT["content"]), ("gpt", REPLY)
        ),
    },
    "swift": {
        "tools": json.dumps(TOOLS),
        "messages": [QUESTION, {"role": "tool_call", "content": CALL_TEXT}, RESULT | {"role": "tool_response"}, ANSWER],
    },
}


@pytest.mark.parametrize("case", CASES)
def test_a_record_trains_as_the_chat_that_it_is(trained, reference, case):
    record, messages = CASES[case]
    assert trained(record) == ([reference(messages)], [])


@pytest.mark.parametrize("template", [ESCAPING, ITERATING], ids=["escaping", "iterating"])
@pytest.mark.parametrize("case", AGENTS)
def test_every_spelling_of_a_tool_call_trains_as_an_object_of_arguments(trained, reference, case, template):
    assert trained(AGENTS[case], template=template) == ([reference(AGENT, TOOLS, template)], [])


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": turns("Hi", "Hello", ASK), "completion": [ANSWER]},
        {"messages": [*turns("Hi"), {"role": "assistant", "content": "Hello", "weight": 0}, *CHAT]},
        {"messages": [*turns("Hi"), {"role": "assistant", "content": "Hello", "loss_scale": 0.0}, *CHAT]},
    ],
)
def test_a_masked_response_is_seen_and_not_trained(trained, reference, record):
    assert trained(record) == ([(reference(turns("Hi", "Hello", ASK, REPLY))[0], reference(CHAT)[1])], [])


@pytest.mark.parametrize("other", [{"messages": CHAT}, {"output": REPLY, "instruction": ASK}])
def test_text_beside_a_chat_is_trained_with_a_warning_whose_advice_works(trained, reference, other):
    packs, warnings = trained({"text": "Locks"} | other)
    assert packs == [reference("Locks")]
    assert f"both 'text' and {next(iter(other))!r}" in warnings[0]
    assert "data.columns.text=null" in warnings[0]
    assert trained({"text": "Locks"} | other, columns={"text": None}) == ([reference(CHAT)], [])


def test_chats_whose_answer_is_in_another_field_are_counted_and_can_be_mapped(trained, reference):
    stray = {"messages": [QUESTION], "answer": REPLY}
    _, (no_response, unused) = trained({"messages": CHAT}, *[stray] * 9)
    assert no_response.startswith("9 records")
    assert "no assistant response" in no_response
    assert "'answer' in 9 records" in unused
    assert trained(stray, columns={"messages": "prompt"}) == ([reference(CHAT)], [])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": CHAT, "label": False}, "'label' .*KTO"),
        ({"conversations": spoken(("human", ASK)), "chosen": ANSWER, "rejected": ANSWER}, "'chosen' .*dpo"),
        ({"messages": CHAT, "images": ["lock.jpg"]}, "only on text, and 'images'"),
    ],
)
def test_preferences_and_images_are_rejected_by_name(trained, record, message):
    with pytest.raises(InputError, match=rf"data\.jsonl, line 2: .*{message}"):
        trained({"messages": CHAT}, record)
