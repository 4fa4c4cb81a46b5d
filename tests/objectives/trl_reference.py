"""Each objective's loss, metrics and gradients from TRL's own trainers, on one padded batch."""

import tempfile
from functools import cache
from types import SimpleNamespace

import numpy as np
import peft
import torch
import transformers
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl.experimental.cpo import CPOTrainer
from trl.experimental.gkd import GKDTrainer

from tests.objectives.cases import REFERENCE, VARIANTS, VOCABULARY
from tests.support import reference
from tests.support.byte_tokenizer import byte_tokenizer
from tests.support.jobs import Result
from tests.support.scratch import new_folder


def student():
    return reference.checkpoint(pad_token_id=0)


def teacher():
    """Another family, with another width and depth."""
    return reference.checkpoint("qwen3", hidden_size=48, num_hidden_layers=3)


@cache
def classifier():
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(student(), num_labels=1)
    model.score.weight.data.normal_(0, 0.2)
    model.save_pretrained(folder := new_folder())
    return folder


@cache
def adapter(name):
    """It includes the LM head, unless the reference is a trainer that does not allow that."""
    if name != "reward":
        head = ["lm_head"] * (name == "simpo" or VARIANTS[name].objective["name"] in ("sft", "distill"))
        return reference.adapter(student(), ("q_proj", "o_proj", "up_proj", *head))
    options = peft.LoraConfig(r=3, target_modules="all-linear", task_type="SEQ_CLS", init_lora_weights=False)
    peft.get_peft_model(_model(name, False), options).save_pretrained(folder := new_folder())
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace('"init_lora_weights": false', '"init_lora_weights": true'))
    return folder


def config_of(name, lora=False):
    objective = VARIANTS[name].objective
    if objective["name"] == "distill" and "top_k" not in objective:
        objective = objective | {"teacher": teacher()}
    config = {"model.path": classifier() if name == "reward" else student(), "objective": objective}
    return config | ({"lora.path": adapter(name)} if lora else {})


@cache
def expected(name, lora):
    """The result, and the metrics that TRL logs."""
    model, (records, options) = _model(name, lora), VARIANTS[name]
    loss, metrics = _LOSSES[options["name"]](model, records, options)
    loss.backward()
    trained = reference.trained(model).items()
    return Result.of(loss.item(), {key: x.grad.numpy() for key, x in trained if ".ref." not in key}), metrics


def _model(name, lora):
    if name != "reward":
        return reference.load(student(), lora=adapter(name) if lora else None)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier()).train()
    return peft.PeftModel.from_pretrained(model, adapter(name), is_trainable=True) if lora else model


def tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), pad_token="!", eos_token="#")


def _trainer(kind, config, model, options, **arguments):
    settings = config(tempfile.gettempdir(), use_cpu=True, bf16=False, gradient_checkpointing=False, **options)
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 8)
    trainer = kind(model=model, args=settings, train_dataset=rows, processing_class=tokenizer(), **arguments)
    trainer.current_gradient_accumulation_steps, model.config.pad_token_id = 1, 0
    return trainer


def _padded(rows, side="right", value=0):
    return pad_sequence([torch.tensor(row) for row in rows], True, value, side)


def _pair_batch(pairs):
    rows = [(pair["prompt_ids"], pair[side]) for side in ("chosen_ids", "rejected_ids") for pair in pairs]
    ids = _padded([prompt + answer for prompt, answer in rows])
    mask = _padded([[0] * len(prompt) + [1] * len(answer) for prompt, answer in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}, mask


def _logged(trainer, names):
    return {ours: trainer._metrics["train"][theirs][-1] for ours, theirs in names.items()}


def _dpo(model, pairs, options):
    batch, mask = _pair_batch(pairs)
    loss, beta = options.get("loss", "sigmoid"), options.get("beta", 0.1)
    if loss == "simpo":
        log_probs = model(**batch).logits[:, :-1].log_softmax(2).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
        means = (log_probs * mask[:, 1:]).sum(1) / mask.sum(1)
        settings = SimpleNamespace(
            alpha=0.0, loss_type=loss, beta=beta, simpo_gamma=options["simpo_gamma"], label_smoothing=0.0
        )
        settings.accelerator = SimpleNamespace(device="cpu")
        losses, chosen, rejected = CPOTrainer.cpo_loss(settings, *means.chunk(2))
        return losses.mean(), {"rewards/chosen": chosen.mean().item(), "rewards/rejected": rejected.mean().item()}
    kinds = {loss: 1.0} | ({"sft": options["sft_weight"]} if "sft_weight" in options else {})
    settings = {"loss_type": list(kinds), "loss_weights": list(kinds.values()), "beta": beta}
    trainer = _trainer(trl.DPOTrainer, trl.DPOConfig, model, settings)
    trainer.precompute_ref_logps, stored = True, torch.tensor(REFERENCE)
    batch |= {"completion_mask": mask, "ref_chosen_logps": stored[::2], "ref_rejected_logps": stored[1::2]}
    names = [f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies")]
    return trainer.compute_loss(model, batch), _logged(trainer, {name: name for name in names})


def _reward(model, pairs, options):
    trainer = _trainer(
        trl.RewardTrainer, trl.RewardConfig, model, {"center_rewards_coefficient": options["center_weight"]}
    )
    batch = _pair_batch(pairs)[0] | {"margin": torch.tensor([pair["margin"] for pair in pairs])}
    return trainer.compute_loss(model, batch), _logged(
        trainer, {"rewards/accuracies": "accuracy", "rewards/margins": "margin"}
    )


def _policy(model, rollouts, options):
    loss = options.get("loss", "grpo")
    settings = {
        "loss_type": "bnpo" if loss == "ppo" else "grpo",
        "importance_sampling_level": "sequence" if loss == "gspo" else "token",
        "epsilon_high": options.get("clip_high"),
        "use_bias_correction_kl": False,
    }
    trainer = _trainer(trl.GRPOTrainer, trl.GRPOConfig, model, settings, reward_funcs=lambda **_: [0.0])
    trainer.beta = options.get("kl_weight", 0.0)

    def column(name, side="right"):
        return _padded([rollout[name] for rollout in rollouts], side)

    prompts, completions = column("prompt_ids", "left"), column("completion_ids")
    batch = {
        "prompt_ids": prompts,
        "prompt_mask": (prompts != 0).long(),
        "completion_ids": completions,
        "completion_mask": (completions != 0).long(),
        "tool_mask": _padded([r.get("completion_mask", [1] * len(r["completion_ids"])) for r in rollouts]),
        "advantages": column("advantage") if loss == "ppo" else torch.tensor([r["advantage"] for r in rollouts]),
        "old_per_token_logps": column("old_log_probs"),
        "ref_per_token_logps": column("ref_log_probs"),
    }
    value = trainer._compute_loss(model, batch)
    return value, _logged(trainer, {"clip_fraction": "clip_ratio/region_mean"} if loss == "ppo" else {})


def _target_logits(model, records):
    ids, labels = _padded([r["input_ids"] for r in records]), _padded([r["labels"] for r in records], value=-100)[:, 1:]
    return model(input_ids=ids).logits[:, :-1][labels != -100].double(), labels[labels != -100]


def _distill(model, records, options):
    logits, labels = _target_logits(model, records)
    if "top_k" in options:
        ids, top = (
            torch.tensor([row for r in records for row in r[name]], dtype=torch.float64)
            for name in ("teacher_ids", "teacher_log_probs")
        )
        others = ((1 - top.exp().sum(1, keepdim=True)) / (VOCABULARY - options["top_k"])).log()
        taught = others.repeat(1, VOCABULARY).scatter(1, ids.long(), top)
    else:
        taught = _target_logits(reference.load(teacher()), records)[0].detach()
    beta = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": options.get("jsd_beta", 0.5)}[
        options.get("loss", "forward_kl")
    ]
    loss = GKDTrainer.generalized_jsd_loss(
        logits[None], taught[None], labels[None], beta, options.get("temperature", 1.0)
    )
    return loss + options.get("sft_weight", 0.0) * torch.nn.functional.cross_entropy(logits, labels), {}


def _sft(model, records, _):
    logits, labels = _target_logits(model, records)
    weights = [np.array(r.get("loss_weights", [1] * len(r["labels"])))[np.array(r["labels"]) != -100] for r in records]
    weights = torch.tensor(np.concatenate(weights))
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none") @ weights / weights.count_nonzero(), {}


_LOSSES = {"sft": _sft, "dpo": _dpo, "reward": _reward, "policy": _policy, "distill": _distill}
