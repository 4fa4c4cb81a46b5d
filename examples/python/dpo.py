"""Direct preference optimisation, with each pair split over the ranks.

XSP_BACKEND=torch torchrun --nproc-per-node 2 examples/python/dpo.py
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xsp
from xsp_torch.transformers import sequence_parallel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [  # a question, the answer to prefer, and the other one
    ("What does the light show?", "Three white flashes every twenty seconds.", "A red beam."),
    ("When does the boat come?", "Every second Tuesday, if the sea is calm.", "Boats come and go."),
]


def dpo_loss(policy, reference, pairs, beta=0.1):
    """The mean over `pairs`, each the token ids of a prompt and its two answers. It is the same on all sp ranks."""
    batch = policy.batch(
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        for prompt, *answers in pairs
        for answer in answers
    )
    with torch.no_grad():
        before = reference.document_log_probs(batch)
    chosen, rejected = (policy.document_log_probs(batch) - before).view(-1, 2).unbind(1)
    return -torch.nn.functional.logsigmoid(beta * (chosen - rejected)).mean()


def tokenised(tokenizer, question, *answers):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    ends = (tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False) for answer in answers)
    return prompt["input_ids"], *ends


def main():
    mesh = xsp.init(sp=2)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model, frozen = (AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32) for _ in range(2))
    policy, reference = sequence_parallel(model, mesh), sequence_parallel(frozen, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    pairs = [tokenised(tokenizer, *pair) for pair in PAIRS[mesh.index("dp") :: mesh.size("dp")]]

    for step in range(1, 4):
        loss = dpo_loss(policy, reference, pairs)
        (loss * len(pairs) / len(PAIRS)).backward()  # With dp, this group's pairs are only a share of the step's.
        policy.sum_gradients()
        optimizer.step()
        optimizer.zero_grad()
        if mesh.rank == 0:
            print(f"step {step} loss {loss:.6f}")
    mesh.close()


if __name__ == "__main__":
    main()
