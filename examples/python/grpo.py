"""Reinforcement learning: transformers generates the rollouts, and xsp updates the model. The reward is for brevity.

XSP_BACKEND=torch python examples/python/grpo.py

XSP_BACKEND=mindspore trains on MindSpore instead, and generates with torch all the same.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xsp

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "How many days are in a week?"]
STEPS, GROUP, MAX_TOKENS = 6, 8, 32

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
actor = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
trainer = xsp.Trainer({"model.path": NAME, "objective.name": "policy", "optim.lr": 2e-5, "train.dtype": "float32"})

for step in range(1, STEPS + 1):
    rollouts, rewards = [], []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_TOKENS, "eos_token_id": tokenizer.eos_token_id}
        ids = torch.tensor([prompt] * GROUP)
        rows = actor.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, len(prompt) :].tolist()
        answers = [
            row[: row.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in row else row for row in rows
        ]
        scores = torch.tensor([1 - len(answer) / MAX_TOKENS for answer in answers])
        advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
        for answer, advantage in zip(answers, advantages, strict=True):
            rollouts.append({"prompt_ids": prompt, "completion_ids": answer, "advantages": advantage})
        rewards.append(scores.mean())

    for rollout, log_probs in zip(rollouts, trainer.log_probs(rollouts), strict=True):
        rollout["old_log_probs"] = log_probs
    metrics = trainer.step(rollouts)
    for name, weight in trainer.weights():
        actor.get_parameter(name).data.copy_(torch.tensor(weight))
    print(f"step {step} reward {sum(rewards) / len(rewards):.3f} grad_norm {metrics['grad_norm']:.3f}")

trainer.close()
