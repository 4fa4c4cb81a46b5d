"""A transformers model with a PEFT adapter. It writes the adapter to runs/peft.

XSP_BACKEND=torch torchrun --nproc-per-node 2 examples/python/peft_lora.py

Pairs of ranks share a batch, so with 4 ranks there are two batches a step.
"""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import xsp
from xsp_torch.transformers import sequence_parallel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

mesh = xsp.init(sp=2)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
parallel = sequence_parallel(model, mesh)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)

texts = [json.loads(line)["text"] for line in Path("examples/lighthouse.jsonl").read_text().splitlines()]
for step, start in enumerate(range(0, len(texts), 4), 1):
    own = texts[start : start + 4][mesh.index("dp") :: mesh.size("dp")]
    loss = parallel.loss(parallel.batch(tokenizer(text) for text in own))
    loss.backward()
    parallel.sum_gradients()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if mesh.rank == 0:
        print(f"step {step} loss {loss:.6f}")

if mesh.rank == 0:
    model.save_pretrained("runs/peft")
mesh.close()
