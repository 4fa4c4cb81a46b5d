"""`SequenceParallelMixin` against the same trainers without it."""

import json
from pathlib import Path

import pytest
import transformers

import xsp
from tests.commands.jobs import succeed, torchrun
from tests.support import reference
from tests.support.equal import assert_close
from tests.support.folders import tensors_in
from tests.support.pages import CHECKOUT
from xsp.errors import InputError
from xsp_torch.transformers import SequenceParallelMixin

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.long)])
def test_training_with_accumulation_and_evaluation_equals_data_parallel_training(tmp_path, world):
    script = Path(__file__).with_name("trainer_script.py")
    for sp in (0, 2):
        succeed([*torchrun(world, [script]), reference.checkpoint(), tmp_path / str(sp), sp], PYTHONPATH=str(CHECKOUT))
    for kind in ("trainer", "sft", "sft-lora"):
        folders = [tmp_path / sp / kind for sp in "20"]
        ours, theirs = (
            [
                line[key]
                for line in json.loads((folder / "log.json").read_text())
                for key in ("loss", "grad_norm", "eval_loss")
                if key in line
            ]
            for folder in folders
        )
        assert len(ours) >= 6
        assert ours == pytest.approx(theirs, rel=1e-5)
        assert_close(*({name: x.numpy() for name, x in tensors_in(folder).items()} for folder in folders))


def test_what_needs_another_loss_or_the_full_logits_is_rejected(tmp_path, backend, monkeypatch):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, *arguments):
            raise NotImplementedError

    monkeypatch.setenv("XSP_BACKEND", backend)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=0.1)
    with pytest.raises(InputError, match=r"OwnLoss.compute_loss\) or label_smoothing_factor or compute_metrics"):
        type("Parallel", (SequenceParallelMixin, OwnLoss), {})(
            reference.load(reference.checkpoint()), args=arguments, compute_metrics=dict, mesh=xsp.init()
        )
