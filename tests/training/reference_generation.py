"""How transformers tokenizes and continues some prompts. It runs in the reference's environment."""

import json
import sys
from pathlib import Path

import torch
import transformers

out, prompts, tokens, *folders = sys.argv[1:]
found = {}
for folder in folders:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, continuations = [], []
    for prompt in json.loads(prompts):
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        greedy = model.generate(**inputs, max_new_tokens=int(tokens), do_sample=False)[0].tolist()
        ids.append(inputs["input_ids"][0].tolist())
        continuations.append(greedy[len(ids[-1]) :])
    found[folder] = {
        "ids": ids,
        "continuations": continuations,
        "chat_template": tokenizer.chat_template,
        "special_tokens": sorted(tokenizer.all_special_tokens),
        "eos_token": tokenizer.eos_token,
        "config": [model.config.eos_token_id, model.config.pad_token_id],
        "generation": [model.generation_config.eos_token_id, model.generation_config.top_k],
    }
Path(out).write_text(json.dumps(found))
