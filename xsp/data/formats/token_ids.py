"""Interpret a record of token ids: its labels, its loss masks, its padding, and the documents that are packed in it."""

from itertools import accumulate, compress, pairwise
from typing import Any

from xsp.data.formats.objective_fields import StoredFields, for_span
from xsp.data.formats.record_fields import RecordFields, preview
from xsp.errors import InputError
from xsp.layout.shard import IGNORE

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "loss_scale", "loss_weights")
_LENGTHS, _OFFSETS = ("seq_lengths", "seq_lens"), ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q")
TOKEN_FIELDS = ("input_ids", "labels", *LOSS_MASKS, "attention_mask", "position_ids", *_LENGTHS, *_OFFSETS)

PROMPT_IDS, _COMPLETION_IDS = ("prompt_ids", "prompt_input_ids"), ("completion_ids", "response_ids")
_COMPLETION_MASKS = ("completion_mask", "response_mask", "loss_mask")
ROLLOUT_FIELDS = (*PROMPT_IDS, *_COMPLETION_IDS, *_COMPLETION_MASKS, "prompt_mask")

Document = tuple[list[int], list[int] | None]
"""Token ids, and their unshifted labels if the record has any."""


def completion_document(prompt: list[int], completion: list[int]) -> Document:
    return prompt + completion, [IGNORE] * len(prompt) + completion


def is_rollout(record: RecordFields) -> bool:
    return "input_ids" not in record and bool(record.present(PROMPT_IDS) and record.present(_COMPLETION_IDS))


def rollout_document(record: RecordFields, stored: StoredFields) -> tuple[Document, StoredFields]:
    """Return the document of a record that has the ids of a prompt and of a completion, and its fields."""
    names = [record.present(group)[0] for group in (PROMPT_IDS, _COMPLETION_IDS)]
    prompt, completion = (integers(record, name) for name in names)
    for name in record.present(("labels", "attention_mask")):
        raise InputError(
            f"{record.source(name)!r} can only be used with 'input_ids'. Beside {record.source(names[0])!r}, use "
            f"'prompt_mask' and 'completion_mask'. To ignore it, set {record.how_to_ignore(name)}."
        )
    labels = completion
    for name in record.present(_COMPLETION_MASKS):
        labels = [
            label if wanted else IGNORE for label, wanted in zip(labels, _mask(record, name, names[1]), strict=True)
        ]
    if "prompt_mask" in record:
        prompt = list(compress(prompt, _mask(record, "prompt_mask", names[0])))
    fields = for_span(stored, len(completion), range(len(completion)), len(prompt))
    return (prompt + completion, [IGNORE] * len(prompt) + labels), fields


def _mask(record: RecordFields, name: str, ids: str) -> list[Any]:
    mask, tokens = integers(record, name, (int, bool, float)), len(integers(record, ids))
    if len(mask) != tokens or set(mask) - {0, 1}:
        raise record.invalid(name, f"0 or 1 for each of the {tokens} tokens of {record.source(ids)!r}")
    return mask


def token_documents(record: RecordFields, stored: StoredFields) -> list[tuple[Document, StoredFields]]:
    """Return the documents of a record that has `input_ids`, without padding, each with its part of the fields."""
    ids = integers(record, "input_ids")
    labels = _labels(record, ids, stored)
    segments = _segments(record, len(ids))
    if not segments:
        return [(([], None), {})]
    cuts = _stated_bounds(record, len(ids), segments[0][0], segments[-1][1])
    positions = _per_token(record, "position_ids", len(ids)) if record.filled(["position_ids"]) else None
    spans: list[tuple[int, int]] = []
    for start, end in segments:
        inner = {cut for cut in cuts if start < cut < end}.union(_restarts(positions, start, end) if positions else ())
        spans += pairwise([start, *sorted(inner), end])
    if spans == [(0, len(ids))]:
        return [((ids, labels), stored)]
    # A document of one token has no target. LLaMA-Factory's padding looks like many of them: its positions are all 0.
    spans = [(start, end) for start, end in spans if end - start > 1] or spans[:1]
    for source, values in stored.values():
        if len(spans) > 1 and values.ndim and len(values) != len(ids):
            raise InputError(f"{source!r} needs an entry for each of the {len(ids):,} tokens of a packed record.")
    return [((ids[a:b], labels and labels[a:b]), for_span(stored, len(ids), range(a, b))) for a, b in spans]


def _labels(record: RecordFields, ids: list[int], stored: StoredFields) -> list[int] | None:
    """Return the labels, with every token that a mask excludes set to -100."""
    labels = _per_token(record, "labels", len(ids), " Labels are unshifted.") if "labels" in record else None
    for name in masks_of(record, stored):
        mask = _per_token(record, name, len(ids), kinds=(int, bool, float))
        if invalid := set(mask) - {0, 1}:
            raise InputError(
                f"{record.source(name)!r} contains {preview(min(invalid))}, but each value of a mask must be 0 or 1. "
                "With objective.name=sft or distill, one of 'loss_weights' and 'loss_scale' may have other values. "
                f"To ignore the field, set {record.how_to_ignore(name)}."
            )
        if 0 in mask:
            labels = [label if wanted else IGNORE for label, wanted in zip(labels or ids, mask, strict=True)]
    return labels


def masks_of(record: RecordFields, stored: StoredFields) -> list[str]:
    """Return the record's loss masks, without the one that the objective reads as weights."""
    taken = {field.source for field in stored.values()}
    return [name for name in record.present(LOSS_MASKS) if record.source(name) not in taken]


def _segments(record: RecordFields, length: int) -> list[tuple[int, int]]:
    """Return the runs of equal values in `attention_mask`, except for the zeros, which are padding."""
    mask = record.structure("attention_mask")
    if mask is None or (isinstance(mask, list) and mask.count(1) == len(mask)):
        return [(0, length)] if length else []
    mask = _per_token(record, "attention_mask", length, kinds=(int, bool, float))
    bounds = [0, *(index for index in range(1, length) if mask[index] != mask[index - 1]), length]
    segments = [(start, end) for start, end in pairwise(bounds) if mask[start]]
    numbers = [mask[start] for start, _ in segments]
    if len(set(numbers)) < len(numbers) or any(number < 0 or number % 1 for number in numbers):
        raise InputError(
            f"{record.source('attention_mask')!r} must be 0 for padding and 1, 2, ... for the documents, and a "
            "document must not be interrupted. A mask that was made by comparing with the EOS token has such gaps."
        )
    return segments


def _stated_bounds(record: RecordFields, length: int, start: int, end: int) -> list[int]:
    """Return the bounds of the documents that a list of lengths or offsets gives. It may leave out the padding."""
    cuts: list[int] = []
    for name in record.filled(_LENGTHS + _OFFSETS):
        single = record.structure(name)
        values = [single] if type(single) is int else integers(record, name)
        offsets = [0, *(accumulate(values) if name in _LENGTHS else values)]
        if offsets != sorted(offsets) or offsets[-1] not in (length, end - start):
            expected = "lengths that add up to" if name in _LENGTHS else "offsets that rise to"
            raise record.invalid(name, f"{expected} the number of tokens ({length:,})")
        cuts += offsets if offsets[-1] == length else [start + offset for offset in offsets]
    return cuts


def _restarts(positions: list[int], start: int, end: int) -> list[int]:
    """Return the indexes at which the position ids start again."""
    breaks = [index for index in range(start + 1, end) if positions[index] != positions[index - 1] + 1]
    if skip := next((index for index in breaks if positions[index] > positions[index - 1]), None):
        raise InputError(
            f"'position_ids' jumps from {positions[skip - 1]} to {positions[skip]}, but xsp numbers the tokens of a "
            "document consecutively. To ignore the field, set data.columns.position_ids=null."
        )
    return breaks


def _per_token(
    record: RecordFields, name: str, length: int, hint: str = "", kinds: tuple[type, ...] = (int,)
) -> list[Any]:
    values = integers(record, name, kinds)
    if len(values) != length:
        raise InputError(
            f"{record.source('input_ids')!r} has {length} entries and {record.source(name)!r} has {len(values)}.{hint}"
        )
    return values


def integers(record: RecordFields, name: str, kinds: tuple[type, ...] = (int,)) -> list[Any]:
    values = record.structure(name)
    if not isinstance(values, list):
        raise record.invalid(name, "a list of integers")
    if set(map(type, values)).difference(kinds):
        invalid = next(value for value in values if type(value) not in kinds)
        raise InputError(f"{record.source(name)!r} must be a list of integers, but contains {preview(invalid)}.")
    return values
