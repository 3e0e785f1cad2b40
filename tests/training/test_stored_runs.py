"""A run from each format version, which every later release must open. Never regenerate one."""

import json
import shutil
from pathlib import Path

import pytest

from ddpkit import training
from ddpkit.errors import UsageError
from ddpkit.training.checkpoint_files import FORMAT_VERSION

STORED = Path(__file__).parent / "stored_runs"
GREEDY = {1: "many devices, one answer.\nmany dev"}
GREEDY[2] = GREEDY[1]  # a Llama with adapters and a published kind of tokenizer, saved padded
GREEDY[3] = "many devices"  # a Llama with a start token, and with the comma as a stop token
each_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@each_version
def test_a_stored_run_gives_the_text_that_it_gave(version):
    model = training.load_model(STORED / f"version-{version}")
    assert model.sample("many", tokens=30, temperature=0) == GREEDY[version]


@each_version
def test_a_stored_run_resumes_with_the_losses_that_it_logged(version, tmp_path):
    last = shutil.ignore_patterns("60")  # which leaves the checkpoint of step 58
    out = shutil.copytree(STORED / f"version-{version}", tmp_path / "run", ignore=last)
    logged = training.read_history(out)
    resumed = training.resume(out, data=STORED / "text.txt", strategy="single")
    # Step 59 tests the weights and the batch; step 60 also the optimizer's state and its recipe.
    assert resumed.history[58:] == [pytest.approx(line, rel=1e-4) for line in logged[58:]]


def test_a_stored_run_converts_with_the_files_of_its_source(tmp_path):
    out = training.convert(STORED / "version-3", tmp_path)
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [2, 4]}
    assert json.loads((out / "config.json").read_text())["pad_token_id"] == 2
    assert (out / "chat_template.jinja").read_text() == "{{ bos_token }}{{ messages[0].content }}"


@pytest.mark.parametrize("stored", ["{}", '{"model": null}'])
def test_a_tokenizer_without_a_model_is_called_damaged(stored, tmp_path):
    out = shutil.copytree(STORED / "version-2", tmp_path / "run")
    (out / "tokenizer.json").write_text(stored)
    with pytest.raises(UsageError, match="is damaged"):
        training.load_model(out)


def test_a_run_that_names_no_masks_resumes_with_those_that_it_had(tmp_path):
    out = shutil.copytree(STORED / "version-1-dropout", tmp_path / "run")  # saved at step 4 of 6
    logged = training.read_history(out)
    resumed = training.resume(out, data=STORED / "text.txt")
    assert resumed.history[4:] == [pytest.approx(line, rel=1e-4) for line in logged[4:]]
    assert json.loads((out / "run.json").read_text())["model"]["dropout_masks"] == "threefry"


# Each was saved at step 2 of 4 by the release that wrote its format. Today's rules would give its
# data other tokens. With each are its data, its prompt's ids and its greedy text in that release.
FOLDER, VALIDATION = "data/folder", {"val_data": STORED / "data/folder/val.jsonl"}
OLD_TOKENS = {
    "version-1-start-token": (f"{FOLDER}/a.jsonl", {}, [6], " rope rope" + " drifts" * 6),
    "version-2-json": ("data/documents.json", {}, None, "}}rrssss"),
    "version-2-folder": (FOLDER, VALIDATION, [6], " grey" + " <|turn|>" * 7),
    "version-2-llama": (f"{FOLDER}/a.jsonl", VALIDATION, [1, 6], " waits" * 8),
}


@pytest.mark.system
@pytest.mark.parametrize("name", OLD_TOKENS)
def test_an_old_run_keeps_its_tokens_also_once_it_is_rewritten(name, tmp_path):
    data, more, prompt_ids, greedy = OLD_TOKENS[name]
    out = shutil.copytree(STORED / name, tmp_path / "run")
    logged = [pytest.approx(line, rel=1e-4) for line in training.read_history(out)]
    for paths in ({"data": STORED / data, **more}, {}):
        model = training.load_model(out)
        converted = training.load_pretrained(training.convert(out, tmp_path / f"{len(paths)}"))
        for each in (model, converted):
            assert each.sample("gull", 8, temperature=0) == f"gull{greedy}"
            assert prompt_ids is None or each.prompt_ids("gull") == prompt_ids

        resumed = training.resume(out, **paths)
        assert resumed.history == logged
        assert resumed.model.prompt_ids("gull") == model.prompt_ids("gull")
        assert json.loads((out / "run.json").read_text())["format_version"] == FORMAT_VERSION
        shutil.rmtree(out / "checkpoints/4")
