"""Very small random models, in the form in which models are published."""

import json

import jax.numpy as jnp
import numpy as np
import pytest


@pytest.fixture
def folder(tmp_path):
    return small_gpt2(tmp_path / "model")


@pytest.fixture
def llama(tmp_path):
    return small_llama(tmp_path / "llama")


def small_gpt2(folder):
    """A very small GPT-2 in the published format, with a token for each byte."""
    sizes = {"vocab_size": 257, "n_layer": 1, "n_head": 2, "n_embd": 8, "n_positions": 16}
    shapes = {"ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,), "h.0.attn.c_attn": (8, 24)}
    shapes |= {"h.0.attn.c_proj": (8, 8), "h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}
    arrays = {"wte.weight": (257, 8), "wpe.weight": (16, 8)}
    for name, shape in shapes.items():
        arrays |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    start_folder(folder, {"model_type": "gpt2", **sizes})
    save_file(random_arrays(arrays, np.float16), folder / "model.safetensors")
    return folder


def small_llama(folder):
    """All that SmolLM2 is not: untied, in two files, with scaled positions and narrow heads."""
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = {"model_type": "llama", "vocab_size": 257, "num_hidden_layers": 2, "hidden_size": 20}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 12}
    config |= {"head_dim": 6, "max_position_embeddings": 96, "rope_theta": 50.0}
    start_folder(folder, config | {"rope_scaling": rope | {"original_max_position_embeddings": 32}})
    layer = {f"self_attn.{n}_proj": (rows, 20) for n, rows in zip("qkv", (24, 12, 12), strict=True)}
    layer |= {"self_attn.o_proj": (20, 24), "mlp.gate_proj": (12, 20), "mlp.up_proj": (12, 20)}
    layer |= {"mlp.down_proj": (20, 12), "input_layernorm": (20,)}
    layer |= {"post_attention_layernorm": (20,)}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (257, 20), "model.norm": (20,), "lm_head": (257, 20)}
    arrays = random_arrays({f"{name}.weight": x for name, x in shapes.items()}, jnp.bfloat16)
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(arrays)}
    for file in set(files.values()):
        held = {name: x for name, x in arrays.items() if files[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def random_arrays(shapes, dtype):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}


def start_folder(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    letters = [*range(33, 127), *range(161, 173), *range(174, 324)]  # GPT-2's names for the bytes
    vocab = {chr(code): i for i, code in enumerate(letters)} | {"<|endoftext|>": 256}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {"version": "1.0", "pre_tokenizer": byte_level, "decoder": byte_level}
    tokenizer |= {"model": {"type": "BPE", "vocab": vocab, "merges": []}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def save_file(*args):
    pytest.importorskip("safetensors.numpy", reason="needs the gpt2 extra").save_file(*args)
