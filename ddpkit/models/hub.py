"""The files of a published model, from a folder or from one commit on the Hugging Face Hub.

A name on the hub is `OWNER/MODEL` or `OWNER/MODEL@REVISION`, where the revision is a branch, a tag
or a commit. The commit's list of files says which files exist, so a failed download is never
mistaken for an optional file that the model does not have.
"""

import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpkit.errors import UsageError, import_extra
from ddpkit.models.published_configs import EXAMPLES

SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")},
}
CHAT_TEMPLATES = "additional_chat_templates"  # the subfolder in which transformers keeps them


class Unavailable(UsageError):
    """A model could not be downloaded: there is no network, or the hub refuses."""


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form of a model on the Hugging Face Hub, and is not a local folder."""
    model = name.partition("@")[0]
    well_formed = model in SHORT_NAMES or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    return bool(well_formed) and not Path(name).is_dir() and not name.endswith(".json")


def pin(name: str) -> str:
    """`NAME@COMMIT` for a model on the hub. A local folder or file is returned unchanged."""
    return f"{name.partition('@')[0]}@{_resolve(name)[1]}" if is_hub_name(name) else name


def fetch(name: str, file: str) -> Path:
    """The path of one file of a model. A file on the hub is downloaded once, into its cache."""
    if path := fetch_if_there(name, file):
        return path
    if not is_hub_name(name):
        raise UsageError(
            f"{name} has no {file}: give a folder with config.json, model.safetensors and "
            "tokenizer.json, as `ddpkit convert` or transformers' save_pretrained writes them"
        )
    with _hub_client(name) as hub:
        where = "the cache, and HF_HUB_OFFLINE is set" if hub.is_offline_mode() else "its files"
    raise UsageError(f"{name} has no {file} in {where}: {EXAMPLES}")


def fetch_if_there(name: str, file: str) -> Path | None:
    """As `fetch`, but None if the model has no such file. A failed download still raises."""
    if not is_hub_name(name):
        path = _folder(name) / file
        return path if path.is_file() else None
    if file not in _hub_files(name):
        return None
    repo, commit = _resolve(name)
    with _hub_client(name) as hub:
        return Path(hub.hf_hub_download(repo, file, revision=commit))


def file_or_fetch(name: str, file: str) -> Path:
    """As `fetch`, but `name` may also be the path of that file itself."""
    path = Path(name).expanduser()
    return path if path.is_file() else fetch(name, file)


def extra_chat_templates(name: str) -> dict[str, str]:
    """The model's chat templates other than its default one: the text of each, by its name."""
    if is_hub_name(name):
        files = [
            Path(file) for file in _hub_files(name) if Path(file).parent.name == CHAT_TEMPLATES
        ]
    else:
        files = list(_folder(name).glob(f"{CHAT_TEMPLATES}/*"))
    return {
        file.stem: fetch(name, f"{CHAT_TEMPLATES}/{file.name}").read_text(encoding="utf-8")
        for file in sorted(files)
        if file.suffix == ".jinja"
    }


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged ({error!r:.120}): fetch it again")


def _folder(name: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise UsageError(f"there is no model or folder called {name!r}: {EXAMPLES}")
    return folder


@functools.cache  # A branch may move between two downloads, so each process resolves it only once.
def _resolve(name: str) -> tuple[str, str]:
    """The repository and the commit that a name on the hub stands for."""
    model, _, revision = name.partition("@")
    repo = SHORT_NAMES.get(model, model)
    with _hub_client(name) as hub:
        return repo, hub.resolve_revision(repo, revision=revision or None).resolved


def _hub_files(name: str) -> list[str]:
    """The paths of all files in the model's commit, whether or not they have been downloaded."""
    repo, commit = _resolve(name)
    with _hub_client(name) as hub:
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            return [file.path for file in hub.get_cached_repo_tree(repo, revision=commit)]
        if hub.is_offline_mode():  # Another program filled the cache. Read it as transformers does.
            folder = Path(hub.snapshot_download(repo, revision=commit, local_files_only=True))
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        with hub.utils.disable_progress_bars():
            # This call caches the list, so that later runs need no network.
            hub.snapshot_download(repo, revision=commit, allow_patterns="config.json")
        return list(hub.list_repo_files(repo, revision=commit))


@contextlib.contextmanager
def _hub_client(name: str) -> Iterator[Any]:
    """The module `huggingface_hub`. Its errors become `Unavailable`, and keep the hub's advice."""
    hub = import_extra("huggingface_hub", "gpt2")
    try:
        with warnings.catch_warnings():  # In a notebook, its progress bar asks for ipywidgets.
            warnings.filterwarnings("ignore", "IProgress not found")
            yield hub
    except Exception as error:  # The types depend on its version, and on its HTTP library.
        # For a file that is not in the cache, the reason is the request that failed.
        reason = error.__cause__ if isinstance(error, FileNotFoundError) else None
        raise Unavailable(
            f"{name} is not a folder, and could not be downloaded from the Hugging Face Hub: "
            + " ".join(str(reason or error).split())
        ) from error
