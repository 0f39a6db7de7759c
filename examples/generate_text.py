"""An ordinary program to shadow: generate_text.py [DEVICE [TYPE]]. Downloads distilgpt2 once."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
device, dtype = [*sys.argv[1:], *["cpu", "float32"][len(sys.argv) - 1 :]]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=getattr(torch, dtype)).to(device)
prompt = tokenizer("A matrix is positive definite if", return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
