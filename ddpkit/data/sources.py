"""Where the text comes from: Python's own documentation, Tiny Shakespeare, or a file."""

import os
from pathlib import Path

from ddpkit.data.text_files import read_text_file
from ddpkit.errors import UsageError

BUILT_IN = ("python-docs", "shakespeare")
SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def load_text(source: str | Path = "python-docs") -> str:
    """The text of "python-docs", "shakespeare" or a file."""
    return "".join(load_pieces(source))


def load_pieces(source: str | Path) -> list[str]:
    """`load_text` in consecutive pieces, which take less memory than one long string."""
    if source == "python-docs":
        return [python_docs()]
    if source == "shakespeare":
        return read_text_file(fetch_shakespeare())
    if not Path(source).expanduser().exists():
        raise UsageError(
            f"there is no file {str(source)!r}: give a text file, python-docs or shakespeare"
        )
    return read_text_file(Path(source).expanduser())


def python_docs() -> str:
    """The text behind Python's `help()`. It differs between Python versions."""
    from pydoc_data.topics import topics

    # Topics repeat long passages, which would leak from the training part into validation.
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def fetch_shakespeare() -> Path:
    """Tiny Shakespeare's file, downloaded the first time and checked every time."""
    import pooch
    import requests

    cache = os.environ.get("DDPKIT_CACHE") or pooch.os_cache("ddpkit")
    remedy = "try again, or get the file another way and pass it as --data FILE"
    try:
        # pooch downloads under another name and renames only a file whose checksum is right.
        return Path(
            pooch.retrieve(
                SHAKESPEARE_URL, f"sha256:{SHAKESPEARE_SHA256}", "tinyshakespeare.txt", cache
            )
        )
    except requests.RequestException as error:
        if error.response is not None:
            cause = f"HTTP status {error.response.status_code}"
        elif isinstance(error, requests.exceptions.ChunkedEncodingError):
            cause = "it was cut off"
        else:
            cause = "no connection"
        raise UsageError(f"could not download {SHAKESPEARE_URL} ({cause}): {remedy}") from error
    except ValueError as error:
        raise UsageError(
            f"the download from {SHAKESPEARE_URL} has the wrong SHA-256 checksum: {remedy}"
        ) from error
