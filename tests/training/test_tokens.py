"""Start, end and stop tokens are the same in training, in `sample` and after `convert`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from ddpkit.data.corpus import Corpus
from ddpkit.data.documents import Source
from ddpkit.data.token_files import tokens_of
from ddpkit.models import hub
from ddpkit.models.sampling import generate
from ddpkit.training import TrainConfig, convert, load_model, load_pretrained, resume, train

safetensors = pytest.importorskip("safetensors.numpy", reason="needs the gpt2 extra")

STORED = Path(__file__).parent / "stored_runs"
DOCUMENTS = STORED / "data/folder/a.jsonl"
WORDS = ["tide", "boat", "gull", "rope", "drifts", "pulls", "waits", "under", "grey", "slow"]
TOKENS = ["<unk>", "<s>", "</s>", "<|turn|>", *WORDS]
SHORT_RUN = {"data": DOCUMENTS, "context": 4, "steps": 2, "warmup": 1, "strategy": "single"}
SHORT_RUN |= {"optimizer": "sgd", "lr": 0.1}
# As an instruction-tuned Llama 3 has them: the stop tokens are not all in config.json.
CHAT_FILES = {
    "generation_config.json": {"eos_token_id": [2, 3], "pad_token_id": 0, "top_k": 7},
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "additional_special_tokens": ["<|turn|>"],
        "chat_template": "stale",
    },
    "chat_template.jinja": "current",
    "additional_chat_templates/tools.jinja": "with tools",
}


def template(*parts):
    """A post-processor that puts special tokens around the text, which is "A"."""
    single = [{"Sequence" if x == "A" else "SpecialToken": {"id": x, "type_id": 0}} for x in parts]
    special = {x: {"id": x, "ids": [TOKENS.index(x)], "tokens": [x]} for x in parts if x != "A"}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


LLAMA_2 = template("<s>", "A")
OFFSETS = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False}
LLAMA_3 = {"type": "Sequence", "processors": [OFFSETS, LLAMA_2]}


def write_llama(folder, post_processor=LLAMA_2, files=(), seed=0, **config):
    """A random Llama with a token for each word, laid out as transformers saves one."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocab = {token: i for i, token in enumerate(TOKENS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": TOKENS[i], "special": True} | flags for i in range(4)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": post_processor,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    }
    shape = {"model_type": "llama", "vocab_size": len(TOKENS), "hidden_size": 8, "eos_token_id": 2}
    shape |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    usual = {"tokenizer.json": tokenizer, "config.json": shape | config}
    usual["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name, content in (usual | dict(files)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + ["mlp.gate_proj", "mlp.up_proj"]
    shapes = {f"model.layers.0.{name}": (8, 8) for name in (*matrices, "mlp.down_proj")}
    shapes |= {f"model.layers.0.{x}_layernorm": (8,) for x in ("input", "post_attention")}
    shapes |= {"model.norm": (8,), "model.embed_tokens": (14, 8), "lm_head": (14, 8)}
    rng = np.random.default_rng(seed)
    weights = {f"{name}.weight": rng.standard_normal(x, np.float32) for name, x in shapes.items()}
    safetensors.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("post_processor", "documents", "expected"),
    [
        (LLAMA_2, ["tide", "boat gull"], "<s> tide </s> <s> boat gull"),
        (LLAMA_3, ["tide", "boat"], "<s> tide </s> <s> boat"),
        (LLAMA_2, ["<s> tide </s>", "<s> boat </s>"], "<s> tide </s> <s> boat </s>"),
        (LLAMA_2, ["tide </s> gull", "boat"], "<s> tide </s> gull </s> <s> boat"),
        (template("<s>", "A", "</s>"), ["tide", "boat"], "<s> tide </s> <s> boat"),
        (template("</s>", "A"), ["tide", "boat </s>", "gull"], "</s> tide </s> boat </s> gull"),
        (OFFSETS, ["tide", "boat </s>", "gull"], "tide </s> boat </s> gull"),
    ],
    ids=["llama 2", "llama 3", "written out", "inside", "adds both", "one token", "no start"],
)
def test_each_document_has_one_start_and_one_end(post_processor, documents, expected, tmp_path):
    tokenizer = load_pretrained(write_llama(tmp_path, post_processor)).tokenizer
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
    ids = tokens_of(Source.find(tmp_path / "a.jsonl"), tokenizer).ids
    assert " ".join(TOKENS[i] for i in ids) == expected


def test_white_space_after_a_documents_own_end_token_does_not_hide_it(tmp_path):
    write_llama(base := tmp_path / "base")
    stored = read_json(base / "tokenizer.json")
    del stored["pre_tokenizer"]
    stored["model"]["vocab"]["\n"] = stored["model"]["vocab"].pop("slow")
    (base / "tokenizer.json").write_text(json.dumps(stored))
    (tmp_path / "a.jsonl").write_text('{"text": "tide</s>\\n"}\n{"text": "boat"}\n')
    ids = tokens_of(Source.find(tmp_path / "a.jsonl"), load_pretrained(base).tokenizer).ids
    assert ids.tolist() == [1, 4, 2, 13, 1, 5]


def test_a_prompt_and_a_text_in_memory_begin_as_a_document_does(tmp_path):
    model = load_pretrained(write_llama(tmp_path))
    assert [model.prompt_ids(x) for x in ("gull", "<s> gull", "")] == [[1, 6], [1, 6], [1]]
    assert Corpus("gull " * 20, model.tokenizer, 1).tokens.tolist() == [1] + [6] * 20


def test_sample_stops_at_any_stop_token_and_leaves_it_out(tmp_path):
    model = load_pretrained(write_llama(tmp_path, files=CHAT_FILES))
    stopped_at = set()
    for seed in range(8):
        unstopped = generate(model.config, model.params, [1, 6], 30, 5.0, seed)
        length = next(i for i, token in enumerate(unstopped) if token in (2, 3))
        expected = " ".join(TOKENS[i] for i in [6, *unstopped[:length]])
        assert model.sample("gull", 30, 5.0, seed) == expected
        stopped_at.add(unstopped[length])
    assert stopped_at == {2, 3}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A fine-tuned Llama and a new GPT with its tokenizer. Their source has since been moved."""
    root = tmp_path_factory.mktemp("runs")
    base = write_llama(root / "base", LLAMA_3, CHAT_FILES, pad_token_id=0)
    train(TrainConfig(init_from=base, out=root / "llama", **SHORT_RUN))
    train(TrainConfig(tokenizer=base, layers=1, heads=2, width=8, out=root / "gpt", **SHORT_RUN))
    Path(base).rename(root / "moved")
    return root


def test_fine_tuning_trains_the_start_token(runs):
    before, after = load_pretrained(runs / "moved").params, load_model(runs / "llama").params
    changed = (before["tokens"] != after["tokens"]).any(axis=1)
    assert changed[:4].tolist() == [False, True, True, False]


def test_a_new_gpt_is_prompted_with_the_start_token_and_stops_at_its_own_end(runs, tmp_path):
    model = load_model(runs / "gpt")
    for each in (model, load_pretrained(convert(model, tmp_path))):
        assert (each.prompt_ids("gull"), each.tokenizer.stop) == ([1, 6], (2,))


def test_convert_carries_the_sources_files_over_from_a_resumed_run(runs, tmp_path):
    resume(run := shutil.copytree(runs / "llama", tmp_path / "run"))  # rewrites run.json
    out = convert(run, tmp_path / "out")
    assert read_json(out / "generation_config.json") == CHAT_FILES["generation_config.json"]
    config, settings = read_json(out / "config.json"), read_json(out / "tokenizer_config.json")
    assert [config[f"{name}_token_id"] for name in ("bos", "eos", "pad")] == [1, 2, 0]
    assert settings["additional_special_tokens"] == ["<|turn|>"]
    assert settings["chat_template"] == (out / "chat_template.jinja").read_text() == "current"
    assert (out / "additional_chat_templates/tools.jinja").read_text() == "with tools"


@pytest.mark.system
def test_transformers_tokenizes_and_stops_as_we_do_before_and_after_convert(runs, tmp_path):
    python = os.environ.get("DDPKIT_REFERENCE_PYTHON", "")
    if not os.path.exists(python):
        pytest.importorskip("transformers", reason="see requirements/reference.txt")
        python = sys.executable
    special = {"eos_token": {"content": "<|turn|>"}, "additional_special_tokens": ["</s>"]}
    older_layout = {"special_tokens_map.json": special}
    sources = [
        str(runs / "moved"),
        write_llama(tmp_path / "older", files=older_layout, eos_token_id=[3, 9]),
    ]
    models = {source: load_pretrained(source) for source in sources}
    old_runs = [STORED / f"version-{name}" for name in ("1-start-token", "2-folder", "2-llama")]
    to_convert = [*models.values(), *map(load_model, (runs / "llama", runs / "gpt", *old_runs))]
    converted = [str(convert(x, tmp_path / f"converted-{i}")) for i, x in enumerate(to_convert)]
    models |= dict(zip(converted, to_convert, strict=True))

    script, out = Path(__file__).with_name("reference_generation.py"), tmp_path / "found.json"
    subprocess.run([python, script, out, json.dumps(WORDS), "3", *models], check=True, timeout=600)
    theirs = read_json(out)
    for name, model in models.items():
        assert [model.prompt_ids(word) for word in WORDS] == theirs[name]["ids"], name
        stop = {TOKENS[i] for i in model.tokenizer.stop}
        for word, ids in zip(WORDS, theirs[name]["continuations"], strict=True):
            assert len(ids) == 3 or TOKENS[ids[-1]] in stop, name
            words = [TOKENS[i] for i in ids[:-1]] + [x for x in [TOKENS[ids[-1]]] if x not in stop]
            assert model.sample(word, 3, temperature=0) == " ".join([word, *words]), name
    for source, copy in zip(sources, converted, strict=False):
        early = {ids[-1] for ids in theirs[source]["continuations"] if len(ids) < 3}
        assert early - {2}, "no prompt reached a stop token other than the usual one"
        assert theirs[copy]["continuations"] == theirs[source]["continuations"]
        for key in ("chat_template", "eos_token", "config", "generation"):
            assert theirs[copy][key] == theirs[source][key], key
        assert set(theirs[copy]["special_tokens"]) >= set(theirs[source]["special_tokens"])
    assert theirs[converted[2]]["chat_template"] == {"default": "current", "tools": "with tools"}


def test_a_run_records_the_hubs_commit_and_keeps_it_when_the_branch_moves(tmp_path, monkeypatch):
    commits = {x * 40: write_llama(tmp_path / x, seed=i) for i, x in enumerate("ab")}
    from_folder = hub.fetch_if_there
    monkeypatch.setattr(hub, "extra_chat_templates", lambda name: {})
    monkeypatch.setattr(hub, "pin", lambda name: f"{name}@{'a' * 40}")
    monkeypatch.setattr(
        hub, "fetch_if_there", lambda name, file: from_folder(commits[name[-40:]], file)
    )
    first = train(
        TrainConfig(init_from="someone/model", out=(out := tmp_path / "run"), **SHORT_RUN)
    )
    assert read_json(out / "run.json")["revision"] == "a" * 40

    monkeypatch.setattr(hub, "pin", lambda name: f"{name}@{'b' * 40}")
    shutil.rmtree(out / "checkpoints")  # as if it had been killed before its first save
    for name in ("summary.json", "metrics.jsonl"):
        (out / name).unlink()
    unused = shutil.copytree(out, tmp_path / "unused")  # a new run there takes the new commit
    assert (
        train(TrainConfig(init_from="someone/model", out=unused, **SHORT_RUN)).losses
        != first.losses
    )
    assert read_json(unused / "run.json")["revision"] == "b" * 40
    for _ in range(2):
        assert resume(out, init_from="someone/model").losses == first.losses
        assert read_json(out / "run.json")["revision"] == "a" * 40


WORKER = """
import os, sys
from ddpkit import UsageError, cluster, training

with cluster.join() as job:
    for place in ("same", "different"):
        os.chdir(f"{sys.argv[1]}/{place}/{job.process_id}")
        shape = {"context": 4, "steps": 1, "devices": 2}
        try:
            training.train(training.TrainConfig(init_from="base", data=sys.argv[2], **shape))
            print(f"{place} trained\\n", end="", flush=True)  # One write, so that lines do not mix.
        except UsageError as error:
            print(f"{place} {error}\\n", end="", flush=True)
"""


@pytest.mark.system
def test_processes_whose_weights_differ_under_one_name_are_refused(tmp_path):
    for place, seed in {"same/0": 0, "same/1": 0, "different/0": 0, "different/1": 1}.items():
        write_llama(tmp_path / place / "base", seed=seed)
    (tmp_path / "worker.py").write_text(WORKER)
    launch = [sys.executable, "-m", "ddpkit", "launch", "--processes", "2", "--join-timeout", "200"]
    worker = [tmp_path / "worker.py", tmp_path, DOCUMENTS]
    env = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
    printed = subprocess.check_output([*launch, "--", *worker], env=env, text=True, timeout=600)
    assert "same trained" in printed
    assert "different the processes find different models under --init-from base" in printed
    assert "different trained" not in printed


@pytest.mark.parametrize(
    ("before", "after"),
    [("float32", "bfloat16"), pytest.param("float16", "bfloat16", marks=pytest.mark.long)],
)
def test_resuming_lora_in_another_precision_keeps_the_frozen_digits(before, after, tmp_path):
    settings = SHORT_RUN | {"init_from": write_llama(tmp_path / "base"), "lora": 2, "warmup": 0}
    train(TrainConfig(out=(out := tmp_path / "run"), precision=before, **settings))
    stored = load_model(out).params
    with pytest.warns(UserWarning, match="was"):
        resume(out, steps=3, precision=after, keep_checkpoints=1)
    unchanged = jax.tree.map(np.array_equal, stored, load_model(out).params)
    for path, same in jax.tree.leaves_with_path(unchanged):
        assert same != ("lora" in jax.tree_util.keystr(path)), path


@pytest.mark.system
def test_frozen_weights_that_are_held_in_float32_compute_in_bfloat16(tmp_path):
    settings = SHORT_RUN | {"init_from": write_llama(tmp_path / "base"), "lora": 2, "lr": 1e-20}
    results = {}
    for precision in ("float32", "bfloat16"):
        train(TrainConfig(out=tmp_path / precision, precision=precision, **settings))
        with pytest.warns(UserWarning, match="was"):
            results[precision] = resume(tmp_path / precision, steps=3, precision="bfloat16")
    widened, native = results.values()
    assert widened.model.params["tokens"].dtype == "float32"
    assert native.model.params["tokens"].dtype == "bfloat16"
    assert widened.losses[2] == pytest.approx(native.losses[2], rel=1e-6)
    assert widened.losses[1] != pytest.approx(native.losses[1], rel=1e-5)
