"""The records of each objective: their tokens against TRL's, their fields, their packs, and their errors."""

import csv
import json

import numpy as np
import pytest
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.commands.jobs import write_records
from tests.data.indexed import write_indexed
from tests.support.tiny import write_chat_model
from xsp.config.load import load
from xsp.data.dataset import PackedDataset
from xsp.errors import InputError
from xsp.layout.pack import Pack
from xsp.run.data import DataPreparer
from xsp.run.trainable import TrainableModel

DPO, POLICY = "objective.name=dpo", "objective.name=policy"


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


PROMPT, (GOOD, BAD) = said("Hi", "Yes?", "Reef?"), ({"role": "assistant", "content": text} for text in ("North", "No"))
SHARE_GPT = [{"from": ("human", "gpt")[n % 2], "value": turn["content"]} for n, turn in enumerate(PROMPT)]
CHAT_PAIRS = {
    "TRL": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "TRL, implicit": {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "text answers": {"prompt": PROMPT, "chosen": "North", "rejected": "No"},
    "UltraFeedback": {
        "prompt": "Reef?",
        "chosen": [*PROMPT, GOOD],
        "rejected": [*PROMPT, BAD],
        "messages": [*PROMPT, GOOD],
    },
    "ShareGPT": {
        "conversations": SHARE_GPT,
        "chosen": {"from": "gpt", "value": "North"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    "Alpaca": {"instruction": "Reef?", "input": "", "history": [["Hi", "Yes?"]], "chosen": "North", "rejected": "No"},
    "ms-swift": {"messages": [*PROMPT, GOOD], "rejected_response": "No"},
    "ms-swift, turns": {"messages": [*PROMPT, GOOD], "rejected_response": [BAD]},
    "ms-swift, whole": {"messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
    "ms-swift, query": {"query": "Reef?", "response": "North", "history": [["Hi", "Yes?"]], "rejected_response": "No"},
}
ROLLOUT = {"prompt_ids": [1, 2], "completion_ids": [3, 4, 5], "advantages": 2, "old_log_probs": [-3, -4, -5]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_model(folder := tmp_path_factory.mktemp("pairs") / "model")
    return folder


@pytest.fixture
def read(model, tmp_path):
    def read(records, *settings):
        if records:
            write_records(tmp_path / "data.jsonl", records)
        config = load([f"model.path={model}", f"data.path={tmp_path}/data.jsonl", "data.shuffle=false", *settings])
        trainable = TrainableModel.of(config)
        return DataPreparer(trainable.config, trainable.source, trainable.model).all()

    return read


def split(pack):
    """Each document's ids and targets."""
    ids, targets = (np.split(column, pack.cu_seqlens[1:-1]) for column in (pack.input_ids, pack.targets))
    return [(one.tolist(), other[other >= 0].tolist()) for one, other in zip(ids, targets, strict=True)]


def in_trl(model, record, folder):
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<end>")
    settings = trl.DPOConfig(folder, use_cpu=True, bf16=False)
    loaded = AutoModelForCausalLM.from_pretrained(model)
    (row,) = trl.DPOTrainer(
        loaded, args=settings, train_dataset=Dataset.from_list([record]), processing_class=tokenizer
    ).train_dataset
    return [(row["prompt_ids"] + row[side], row[side]) for side in ("chosen_ids", "rejected_ids")]


@pytest.mark.parametrize("record", CHAT_PAIRS.values(), ids=CHAT_PAIRS)
def test_every_format_of_a_pair_gives_trls_tokens_also_as_csv(read, model, tmp_path, record):
    data = read([record], DPO)
    assert (split(data.dataset[0]), data.warnings) == (in_trl(model, CHAT_PAIRS["TRL"], tmp_path), [])
    with (tmp_path / "data.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([record, [x if isinstance(x, str) else json.dumps(x) for x in record.values()]])
    Dataset.from_list([record]).to_parquet(tmp_path / "data.parquet")
    for name in ("data.csv", "data.parquet"):
        assert read(None, DPO, f"data.path={tmp_path / name}").dataset.digest == data.dataset.digest


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "The reef is", "chosen": " north.", "rejected": " gone"},
        {"chosen": "It is north.", "rejected": "It is gone"},
    ],
)
def test_a_pair_of_plain_text_is_concatenated_as_in_trl(read, model, tmp_path, record):
    data = read([record], DPO)
    assert split(data.dataset[0]) == in_trl(model, record, tmp_path)
    assert "does not get the model's chat template" in data.warnings[0]


def pairs_of(*lengths):
    return [{"prompt_ids": [n], "chosen_ids": [1] * a, "rejected_ids": [2] * b} for n, (a, b) in enumerate(lengths, 3)]


def test_a_pair_stays_together_through_shuffling_packing_and_holding_out(read):
    records = pairs_of(*np.random.default_rng(0).integers(1, 12, (60, 2)).tolist())
    data = read(records, DPO, "data.seq_len=40", "data.shuffle=true", "data.eval_fraction=0.3")
    packs = [split(part[n]) for part in (data.dataset, data.eval_data) for n in range(len(part))]
    found = [(pack[n][0], pack[n + 1][0]) for pack in packs for n in range(0, len(pack), 2)]
    assert sorted(found) == [(r["prompt_ids"] + r["chosen_ids"], r["prompt_ids"] + r["rejected_ids"]) for r in records]
    assert max(data.dataset.token_counts) <= 40


@pytest.mark.parametrize(("overlong", "lengths"), [("truncate", [3, 7, 5, 5, 2, 2]), ("drop", [2, 2])])
def test_an_overlong_pair_is_cut_at_its_longer_side_or_dropped(read, overlong, lengths):
    dataset = read(pairs_of((2, 20), (9, 9), (1, 1)), DPO, "data.seq_len=10", f"data.overlong={overlong}").dataset
    assert np.diff(dataset.bounds).tolist() == lengths
    assert dataset.summary.startswith("3 pairs (2 ")


@pytest.mark.parametrize(
    "record",
    [
        ROLLOUT | {"completion_mask": [1, 0, 1], "old_log_probs": [-3, None, -5]},
        ROLLOUT | {"response_mask": [1, 0, 1], "old_log_probs": [-3, -5]},
        {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 0, 1], "advantage": 2, "old_log_probs": [-9, -3, -9, -5]},
        {
            "input_ids": [0, 1, 2, 3, 4, 5],
            "attention_mask": [0, 1, 1, 1, 1, 1],
            "labels": [-100, -100, -100, 3, -100, 5],
            "advantages": [0, 0, 0, 2, 0, 2],
            "old_per_token_logps": [0, None, -9, -3, -9, -5],
        },
    ],
)
def test_a_rollouts_numbers_line_up_with_its_targets_however_they_are_stored(read, record):
    pack = read([record], POLICY).dataset[0]
    assert pack.targets.tolist() == [-100, 3, -100, 5, -100]
    assert [pack.extras[name][[1, 3]].tolist() for name in ("advantages", "old_log_probs")] == [[2, 2], [-3, -5]]


def test_weights_of_turns_tokens_and_records_survive_splitting_blending_and_saving(read, tmp_path):
    chat = said("a", "bb", "c", "d", "e", "f")
    chat[1]["weight"], chat[5]["loss_scale"] = 0.5, 3
    records = [
        {"text": "pq"},
        {"messages": chat, "loss_weights": 2},
        {"input_ids": [1, 2, 3, 4], "loss_scale": [1, 7, 0, 1]},
    ]
    write_records(tmp_path / "plain.jsonl", [{"text": "xyz"}])
    paths = f"data.path=[1, {tmp_path}/data.jsonl, 0.2, {tmp_path}/plain.jsonl]"
    read(records, paths, "data.seq_len=16", "data.overlong=split").dataset.save(tmp_path / "saved")
    dataset = PackedDataset.open(tmp_path / "saved")
    pack = Pack.join([dataset[n] for n in range(len(dataset))])
    weights = pack.extras["loss_weights"][pack.targets >= 0].tolist()
    assert [weight for weight in weights if weight != 1] == [2, 2, 6, 6, 7]


def test_weights_of_zero_and_one_give_the_data_of_a_mask(read):
    masked, weighted = (
        read([{"input_ids": [1, 2, 3], name: [1, 0, 1]}]).dataset for name in ("loss_mask", "loss_weights")
    )
    assert (weighted.digest, weighted.extras) == (masked.digest, {})


TOP_2 = "objective={name: distill, top_k: 2}"
STORED = {"input_ids": [1, 2], "teacher_ids": [[3, 4]], "teacher_log_probs": [[-1, -2]]}


@pytest.mark.parametrize(
    ("record", "settings", "words"),
    [
        ({"text": "a"}, [DPO], "line 1: this objective needs a pair.* has 'text'"),
        (CHAT_PAIRS["TRL"], [], "preference data for objective.name=dpo or reward"),
        (CHAT_PAIRS["TRL"] | {"images": ["a.png"]}, [DPO], "trains only on text"),
        (CHAT_PAIRS["TRL"], [DPO, "data.seq_len=9"], "line 1: this pair has 1.. tokens in its two documents"),
        (CHAT_PAIRS["TRL"], [DPO, "data.packing=stream"], "cannot be used with data.packing=stream"),
        ({"messages": PROMPT, "rejected_response": "No"}, [DPO], "must end with the chosen response"),
        ({"chosen_ids": [], "rejected_ids": [1]}, [DPO], "'chosen_ids' is empty"),
        ({"chosen_ids": [1, 999], "rejected_ids": [1, 2]}, [DPO], "999, which is outside the model's vocabulary"),
        (CHAT_PAIRS["TRL"] | {"margin": [1]}, ["objective.name=reward"], "'margin' must be a number"),
        (ROLLOUT | {"advantages": None}, [POLICY], "needs 'advantages' in each record"),
        (ROLLOUT | {"old_log_probs": -12}, [POLICY], "'old_log_probs' must be a list of numbers"),
        (ROLLOUT | {"old_log_probs": [-1]}, [POLICY], "has 1 entries, but needs one for each of the document's 5"),
        (ROLLOUT | {"old_log_probs": [-1, None, -1]}, [POLICY], "null, NaN or infinite"),
        (ROLLOUT | {"old_log_probs": [0.5] * 3}, [POLICY], "a log-probability cannot be above 0"),
        (ROLLOUT, [POLICY, "objective.kl_weight=0.1"], "needs 'ref_log_probs'"),
        ({"input_ids": [1, 2], "loss_weights": [1, -1]}, [], "a weight cannot be negative"),
        (STORED | {"teacher_ids": [[3, 3]]}, [TOP_2], "must be different token ids"),
        (STORED | {"teacher_log_probs": [[3, 1]]}, [TOP_2], "not logits"),
        (STORED | {"teacher_ids": [[3, 4, 5]]}, [TOP_2], "a list with 2 numbers for each token"),
        (STORED, ["objective.name=distill"], "exactly one of objective.teacher"),
        (STORED, [DPO, "objective.bata=1"], "Did you mean 'beta'"),
        (STORED, [DPO, "objective.loss=hinge"], "must be one of sigmoid, ipo"),
        (STORED, ["objective.beta=1"], "not a key of objective.name=sft"),
        (STORED, ["objective.name=kto"], "Unknown objective 'kto'"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(read, record, settings, words):
    with pytest.raises(InputError, match=words):
        read([record], *settings)


def test_megatron_data_has_no_pairs(read, tmp_path):
    write_indexed(tmp_path / "corpus", [[1, 2, 3]])
    with pytest.raises(InputError, match="lacks the fields of this objective"):
        read(None, DPO, f"data.path={tmp_path}/corpus")


def test_truncation_may_not_remove_a_whole_response(read):
    pair = {"prompt_ids": [1] * 6, "chosen_ids": [2], "rejected_ids": [3]}
    with pytest.raises(InputError, match=r"line 2: data\.overlong=truncate would remove a whole response"):
        read([*pairs_of((1, 1)), pair], DPO, "data.seq_len=10", "data.overlong=truncate")
