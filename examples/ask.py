"""Asks a LoRA run's model some questions, before and after training. It uses only transformers and PEFT.

Usage: python examples/ask.py RUN QUESTION...
"""

import sys
from pathlib import Path

import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

run, questions = Path(sys.argv[1]), sys.argv[2:]
system = yaml.safe_load((run / "recipe.yaml").read_text(encoding="utf-8"))["data"]["system"]
tokenizer = AutoTokenizer.from_pretrained(run / "model")
model = AutoPeftModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32)


def answer(question: str) -> str:
    chat = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


for question in questions:
    with model.disable_adapter():
        before = answer(question)
    print(f"\n{question}\n  before: {before!r}\n  after:  {answer(question)!r}")
