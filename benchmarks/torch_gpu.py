"""One run of the PyTorch baseline in bfloat16, for gpu.py: JSON in and JSON out."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_gpt import GPT, learning_rate, make_optimizer

ATTENTION = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def losses(settings: dict[str, Any]) -> Iterator[float]:
    """Train. As in ddpkit, each loss is read a step late, so the GPU always has work."""
    device, shape = settings["device"], settings["shape"]
    on_gpu, size, context = device == "cuda", settings["batch_size"], shape["context"]
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    tokens = torch.from_numpy(np.load(settings["tokens"]).astype(np.int64))
    padded_vocabulary = -(-(int(tokens.max()) + 1) // 64) * 64
    model = GPT(padded_vocabulary, **shape, dropout=settings["dropout"], bias=settings["bias"])
    model, tokens = model.to(device), tokens.to(device)
    forward = model if settings["mode"] == "eager" else torch.compile(model, mode=settings["mode"])
    optimizer, offsets = make_optimizer(model), torch.arange(context + 1, device=device)
    earlier = None

    for step in range(10_000):
        sequences = tokens[torch.randint(len(tokens) - context, (size, 1), device=device) + offsets]
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, 10_000)
        kernel = sdpa_kernel(ATTENTION[settings["attention"]]) if on_gpu else None
        with torch.autocast(device, torch.bfloat16), kernel or contextlib.nullcontext():
            loss = forward(sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        # `loss.item()` would wait for all the work that has been queued.
        copy = loss.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if on_gpu else None
        if earlier:
            if on_gpu:
                earlier[1].synchronize()
            yield earlier[0].item()
        earlier = copy, copied


def main(settings: dict[str, Any]) -> None:
    clock, seen = [], []
    for _, loss in zip(range(settings["count"]), losses(settings), strict=False):
        clock.append(time.time())
        seen.append(loss)
    # Reserved, not allocated: the memory that CUDA graphs use is in no other count.
    peak = torch.cuda.max_memory_reserved() if settings["device"] == "cuda" else 0
    print(json.dumps({"clock": clock, "losses": seen, "peak_bytes": peak}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
