"""Train with transformers' Trainer and TRL's SFTTrainer: `MODEL OUTPUT SP`. With an sp of 0, xsp is not used."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import transformers
import trl
from datasets import Dataset

import xsp
from tests.support.byte_tokenizer import byte_tokenizer
from xsp_torch.transformers import SequenceParallelMixin

folder, output, sp = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
mesh = xsp.init(sp=sp) if sp else None
random = np.random.default_rng(0)
rows = [{"input_ids": random.integers(1, 96, length).tolist()} for length in random.integers(2, 30, 28)]
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), pad_token="!", eos_token="#")
common = {
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
    "eval_strategy": "steps",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
KINDS = {
    "trainer": lambda: (
        transformers.Trainer,
        transformers.TrainingArguments(output, **common),
        {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)},
    ),
    "sft": lambda: (trl.SFTTrainer, trl.SFTConfig(output, **common), {}),
    "sft-packed": lambda: (trl.SFTTrainer, trl.SFTConfig(output, packing=True, max_length=40, **common), {}),
    "sft-lora": lambda: (trl.SFTTrainer, trl.SFTConfig(output, **common), {"peft_config": peft.LoraConfig(r=2)}),
}
for name, make in KINDS.items():
    transformers.set_seed(0)
    kind, arguments, more = make()
    if mesh:
        kind, more = type("Parallel", (SequenceParallelMixin, kind), {}), more | {"mesh": mesh}
    held = Dataset.from_list([{"input_ids": row["input_ids"][:2] * 5} for row in rows[:8]])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trainer = kind(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        eval_dataset=held,
        processing_class=tokenizer,
        **more,
    )
    trainer.train()
    trainer.save_model(output / name)
    if trainer.is_world_process_zero():
        (output / name / "log.json").write_text(json.dumps(trainer.state.log_history))
