"""Records of token ids: masks, padding and packed rows."""

import json

import pytest

from xsp.config.schema import DataConfig
from xsp.data.formats.records import RecordLocation, examples_of
from xsp.data.prepare import prepare
from xsp.errors import InputError

IDS, NO = [5, 6, 7, 8, 9], -100
SPLIT = [([5, 6], None), ([7, 8, 9], None)]


def documents(fields):
    examples = list(examples_of("data.jsonl", [(RecordLocation(3), {"input_ids": IDS} | fields)], {}))
    assert not any(example.unused for example in examples)
    return [(example.content, example.labels) for example in examples]


@pytest.fixture
def prepared(tmp_path):
    def run(*records, **settings):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        data = DataConfig(path=tmp_path / "data.jsonl", shuffle=False, **settings)
        return prepare(data, vocabulary=100, tokenizer=pytest.fail, seed=0).dataset

    return run


def targets(dataset):
    return [token for pack in dataset for token in pack.targets.tolist() if token != NO]


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask", "loss_scale", "loss_weights"])
def test_only_the_tokens_that_a_mask_includes_are_targets(prepared, mask):
    assert targets(prepared({"input_ids": IDS, mask: [0, 0, 1, 0, 1]})) == [7, 9]


def test_mindspeeds_padded_rows_train_only_their_labels(prepared):
    record = {"input_ids": [*IDS, 0, 0], "labels": [NO, NO, 7, 8, 9, NO, NO], "attention_mask": [1] * 7}
    dataset = prepared(record, record)
    assert targets(dataset) == [7, 8, 9] * 2
    assert dataset.digest == prepared(*[record | {"attention_mask": None}] * 2).digest


def test_rows_that_trl_packed_give_the_packs_of_their_documents(prepared):
    from datasets import Dataset
    from trl.data_utils import pack_dataset

    records = [
        {"input_ids": list(range(size, 2 * size)), "completion_mask": [0, 0] + [1] * (size - 2)}
        for size in (7, 5, 4, 3)
    ]
    rows = pack_dataset(Dataset.from_list(records), seq_length=12).to_list()
    assert len(rows) == 2
    assert prepared(*rows).digest == prepared(*records).digest


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attention_mask": [1] * 5, "loss_mask": [1] * 5, "seq_lengths": 5, "position_ids": IDS}, [(IDS, None)]),
        (
            {"labels": [5, NO, 7, 8, 9], "completion_mask": [0, 1, 1, 1, 1], "loss_mask": [True] * 4 + [0.0]},
            [(IDS, [NO, NO, 7, 8, NO])],
        ),
        ({"attention_mask": [0, 1, 1, 1, 0], "labels": IDS}, [([6, 7, 8], [6, 7, 8])]),
        ({"attention_mask": [False, False, True, True, True], "position_ids": [1, 1, 0, 1, 2]}, SPLIT[1:]),
        ({"attention_mask": [0] * 5}, [([], None)]),
        ({"input_ids": [], "labels": []}, [([], None)]),
        ({"attention_mask": [1, 1, 2, 2, 2]}, SPLIT),
        ({"attention_mask": [1, 1, 0, 2, 2]}, [([5, 6], None), ([8, 9], None)]),
        ({"attention_mask": [0, 1, 1, 1, 1], "seq_lengths": [2, 2]}, [([6, 7], None), ([8, 9], None)]),
        ({"seq_lengths": [2, 3]}, SPLIT),
        ({"cu_seqlens": [0, 2, 5, 5]}, SPLIT),
        ({"position_ids": [0, 1, 0, 1, 2], "labels": IDS}, [(ids, ids) for ids, _ in SPLIT]),
        ({"position_ids": [0, 1, 0, 0, 0]}, SPLIT[:1]),
    ],
)
def test_masks_padding_and_bounds_are_applied_to_lists_and_to_csv_cells(fields, expected):
    cells = {name: json.dumps(value) for name, value in ({"input_ids": IDS} | fields).items()}
    assert documents(fields) == documents(cells) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_ids": [1, True]}, "must be a list of integers, but contains true"),
        ({"input_ids": [1, 2.5]}, "but contains 2.5"),
        ({"input_ids": [[1, 2]]}, r"but contains \[1, 2\]"),
        ({"input_ids": 1}, "'input_ids' must be a list of integers, not 1"),
        ({"input_ids": "1 2"}, "'input_ids' must be a list of integers"),
        ({"labels": [2]}, "'input_ids' has 5 entries and 'labels' has 1. Labels are unshifted"),
        ({"completion_mask": [1]}, "'input_ids' has 5 entries and 'completion_mask' has 1"),
        ({"attention_mask": [1, 0]}, "'input_ids' has 5 entries and 'attention_mask' has 2"),
        ({"loss_mask": [0, 1, 1, 2, 1]}, "'loss_mask' contains 2, but each value of a mask must be 0 or 1"),
        ({"attention_mask": [1, 1, 0, 1, 1]}, "a document must not be interrupted"),
        ({"attention_mask": [-1, 0, 0, 0, 0]}, "'attention_mask' must be 0 for padding"),
        ({"seq_lengths": [2, 2]}, r"'seq_lengths' must be lengths that add up to the number of tokens \(5\)"),
        ({"seq_lengths": [6, -1]}, "'seq_lengths' must be lengths"),
        ({"cu_seqlens": [0, 3, 2, 5]}, "'cu_seqlens' must be offsets that rise"),
        ({"position_ids": [0, 1, 2, 50, 51]}, "'position_ids' jumps from 2 to 50"),
    ],
)
def test_inconsistent_token_fields_are_rejected(fields, message):
    with pytest.raises(InputError, match=rf"^data\.jsonl, line 3: .*{message}"):
        documents(fields)
