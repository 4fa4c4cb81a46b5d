"""Reject records that supervised training on text would get wrong: those with preferences, rewards or media."""

from xsp.data.formats.record_fields import RecordFields, as_boolean, is_empty, parsed_if_json
from xsp.errors import InputError

MEDIA = ("image", "images", "video", "videos", "audio", "audios", "pixel_values", "pixel_values_videos")
_PAIRS = (
    *("chosen", "rejected", "chosen_messages", "rejected_messages", "rejected_response", "rejected_images"),
    *("chosen_input_ids", "rejected_input_ids", "chosen_ids", "rejected_ids"),
)
_OPENAI_PAIRS = ("preferred_output", "non_preferred_output", "preferred_completion", "non_preferred_completion")
_PURPOSES = {
    **dict.fromkeys(_PAIRS, "preference data for objective.name=dpo or reward"),
    **dict.fromkeys(_OPENAI_PAIRS, "preference data"),
    **dict.fromkeys(("positive_messages", "negative_messages"), "data for an embedding model or a reranker"),
}
_VERDICTS = ("kto_tag", "label")
UNSUPPORTED_FIELDS = frozenset((*MEDIA, *_PURPOSES, *_VERDICTS, "completions", "shift_labels"))


def reject_unsupported(record: RecordFields) -> None:
    """Raise InputError if the record is meant for another objective, or needs more than text."""
    if UNSUPPORTED_FIELDS.isdisjoint(record.values):
        return
    reject_media(record)
    _reject_pairs(record)
    if "completions" in record and "labels" in record:
        raise InputError(
            f"'completions' with {record.source('labels')!r} is stepwise supervision for a process reward model, "
            "which supervised fine-tuning cannot use."
        )
    if "shift_labels" in record and "labels" not in record:
        raise InputError("xsp cannot use 'shift_labels'. Save unshifted 'labels', which line up with 'input_ids'.")


def reject_media(record: RecordFields) -> None:
    for name in record.filled(MEDIA):
        raise media_error(repr(record.source(name)), record.how_to_ignore(name))


def reject_bad_response(record: RecordFields, chat_field: str | None) -> None:
    """Raise InputError if the record has KTO's mark of a bad response."""
    # Beside plain text, 'label' is the class of a classification dataset, and says nothing about the text's quality.
    for name in record.present(_VERDICTS if chat_field else ["kto_tag"]):
        # Alpaca records that were made from such a dataset keep its class number. KTO's label is a boolean there.
        is_class = (chat_field, name) == ("instruction", "label") and str(record.values[name]).isdecimal()
        if as_boolean(record.values[name]) is False and not is_class:
            raise InputError(
                f"{record.source(name)!r} is false or 0. In KTO's data that marks a bad response, which supervised "
                "fine-tuning would train as a good one. Remove such records, or set "
                f"{record.how_to_ignore(name)} if the field means something else."
            )


def reject_classification(record: RecordFields) -> None:
    """Raise InputError if a chat that has no response has a label instead."""
    if "label" in record:
        raise InputError(
            f"a chat with {record.source('label')!r} and no response is data for classification or regression, which "
            "supervised fine-tuning cannot use."
        )


def media_error(what: str, setting: str = "") -> InputError:
    """Return the error for an image, a video or a sound. `setting` is how the user can ignore it, if there is a way."""
    advice = f" To train on the text alone, set {setting}." if setting else ""
    return InputError(f"xsp trains only on text, and {what} is image, audio or video input.{advice}")


def _reject_pairs(record: RecordFields) -> None:
    names = [name for name in record.filled(_PURPOSES) if not isinstance(record.values[name], bool)]
    # Some datasets, such as UltraFeedback, repeat the chosen chat in 'messages' so that SFT can use it.
    chosen, messages = (parsed_if_json(record.values.get(name)) for name in ("chosen", "messages"))
    if names and (is_empty(chosen) or chosen != messages):
        listed = " and ".join(repr(record.source(name)) for name in names)
        raise InputError(
            f"a record with {listed} is {_PURPOSES[names[0]]}, which supervised fine-tuning cannot use. To train on "
            "the good response alone, map it to 'completion' or 'messages' with data.columns, and the bad one to null."
        )
