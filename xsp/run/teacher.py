"""What a job checks about the teacher of distillation before its ranks start."""

from collections.abc import Iterator

from xsp.errors import InputError
from xsp.hub.digest import model_digest
from xsp.hub.source import ModelSource, locate
from xsp.hub.weights.pretrained import PretrainedWeights
from xsp.layout.dims import ParallelDims
from xsp.train.teacher import about_the_teacher, open_teacher

_MAX_DIFFERENT = 0.01
"""The share of ids that may differ. A chat model often renames some of its base model's special tokens."""


def tokenizer_warnings(path: str, student: ModelSource) -> Iterator[str]:
    """Reject a teacher with another tokenizer than the student's, and warn if a few tokens differ."""
    with about_the_teacher():
        teacher = locate(path)
        if not (teacher.file("tokenizer.json") and student.file("tokenizer.json")):
            return
        ours, theirs = student.hf_tokenizer(), teacher.hf_tokenizer()
    different = [n for n in range(ours.size) if n >= theirs.size or ours.token_text(n) != theirs.token_text(n)]
    if not different:
        return
    problem = (
        f"objective.teacher: {len(different):,} of the student's {ours.size:,} token ids, such as {different[0]} "
        f"({ours.token_text(different[0])!r}), mean something else to the teacher's tokenizer."
    )
    if len(different) > _MAX_DIFFERENT * ours.size:
        raise InputError(f"{problem} Distillation needs models that share a tokenizer.")
    yield problem


def fetch_teacher(path: str, vocabulary: int, dims: ParallelDims) -> str:
    """Download and check the teacher's weights, and return their checksum."""
    source, model = open_teacher(path, vocabulary, dims)
    with about_the_teacher():
        return model_digest(source, PretrainedWeights(source.fetch_weights(), model), None)
