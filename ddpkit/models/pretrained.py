"""Published GPT-2 weights, renamed and rearranged to fit our GPT."""

import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ddpkit.errors import UsageError, import_extra
from ddpkit.models.gpt import GPTConfig, param_shapes
from ddpkit.sharding import PyTree, leaf_name

SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")},
}
# Our name for each part, and the published one.
PARTS = {
    "tokens": "wte",
    "positions": "wpe",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "project": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
# Settings that would change the arithmetic, with the value that our GPT has built in.
_BUILT_IN = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_EXAMPLES = "use distilbert/distilgpt2, openai-community/gpt2 or a folder"


class Unavailable(UsageError):
    """A model cannot be had here: there is no network, or the hub refuses."""


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form of a model on the Hugging Face Hub, and is no folder here."""
    well_formed = name in SHORT_NAMES or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return bool(well_formed) and not Path(name).is_dir()


def fetch(name: str, file: str) -> Path:
    """One file of a model in a folder or on the hub, from where it is downloaded once."""
    if not is_hub_name(name):
        folder = Path(name).expanduser()
        if not folder.is_dir():
            raise UsageError(f"there is no model or folder called {name!r}: {_EXAMPLES}")
        if not (folder / file).is_file():
            raise UsageError(
                f"{folder} has no {file}: give a folder with config.json, model.safetensors and "
                "tokenizer.json, as transformers' save_pretrained writes them"
            )
        return folder / file
    with warnings.catch_warnings():  # in a notebook, its progress bar asks for ipywidgets
        warnings.filterwarnings("ignore", "IProgress not found")
        download = import_extra("huggingface_hub", "gpt2").hf_hub_download
    try:
        return Path(download(SHORT_NAMES.get(name, name), file))
    except Exception as error:  # the kinds depend on the version, and on its HTTP library
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise Unavailable(
            f"{name} is not a folder, and its {file} could not be downloaded from the Hugging "
            f"Face Hub ({cause}): check the name and the network, or {_EXAMPLES}"
        ) from error


def read_config(name: str) -> GPTConfig:
    """The shape of a published GPT-2, or an error if the model is of another kind."""
    path = fetch(name, "config.json")
    try:
        stored = dict(json.loads(path.read_bytes()))
        for key, needed in {"model_type": "gpt2", **_BUILT_IN}.items():
            if (got := stored.get(key, _BUILT_IN.get(key))) != needed:
                raise UsageError(f"{name} has {key} {got!r}, and our GPT {needed!r}: {_EXAMPLES}")
        keys = ("vocab_size", "n_layer", "n_head", "n_embd", "n_positions")
        vocab_size, layers, heads, width, context = (int(stored[key]) for key in keys)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}): fetch it again") from error
    return GPTConfig(vocab_size, layers, heads, width, context, bias=True)


def read_params(name: str, config: GPTConfig) -> PyTree:
    """The weights as our parameters. A shorter `config.context` keeps the first positions."""
    safetensors = import_extra("safetensors", "gpt2")
    path = fetch(name, "model.safetensors")
    try:
        with safetensors.safe_open(path, "np") as file:
            keys = {key.removeprefix("transformer."): key for key in file.keys()}  # noqa: SIM118
            return convert(lambda key: file.get_tensor(keys[key]), config)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged, or does not fit its config.json ({error!r}): fetch it again"
        ) from error


def convert(published: Callable[[str], np.ndarray], config: GPTConfig) -> PyTree:
    """Our parameters, from a function that gives each published array by its name."""

    def leaf(path: Any, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        words = leaf_name(path).split("/")
        kind = "bias" if words[-1] == "bias" else "weight"
        if words[0] == "blocks":
            names = [f"h.{i}.{PARTS[words[1]]}.{kind}" for i in range(config.layers)]
            x = np.stack([published(name) for name in names])
        else:
            x = published(f"{PARTS[words[0]]}.{kind}")
        if words[0] == "positions":
            x = x[: config.context]
        if x.shape != wanted.shape:
            raise ValueError(f"{leaf_name(path)} has shape {x.shape}, not {wanted.shape}")
        return np.asarray(by_head(x, config.heads) if "qkv" in words else x, np.float32)

    return jax.tree.map_with_path(leaf, param_shapes(config))


def by_head(qkv: np.ndarray, heads: int) -> np.ndarray:
    """Published columns are all queries, all keys, all values. Ours go head by head."""
    return qkv.reshape(*qkv.shape[:-1], 3, heads, -1).swapaxes(-3, -2).reshape(qkv.shape)
