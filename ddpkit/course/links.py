"""Links between the repository's files, rewritten for a copy that is kept somewhere else."""

import posixpath
import re
from collections.abc import Callable

# Code comes first in the pattern, so that `table[name](x)` is not taken for a link.
CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`]*`|\[(?P<text>[^\[\]]+)\]\((?P<path>[\w./-]+\.\w+)(?P<anchor>#[\w-]*)?\)",
    re.DOTALL,
)


def redirect(markdown: str, home: str, address: Callable[[str], str | None]) -> str:
    """Point each link of a page in the folder `home` at `address(its path in the repository)`.

    Where that is None, the link becomes the name of the file that it meant.
    """

    def replace(found: re.Match[str]) -> str:
        if found["path"] is None:
            return found[0]
        text, path = found["text"], posixpath.normpath(f"{home}/{found['path']}")
        is_lesson = path.endswith(".ipynb")
        if target := address(path):
            return f"[{text}]({target}{'' if is_lesson else found['anchor'] or ''})"
        name = posixpath.basename(path) if is_lesson else path
        return text if name in text else f"{text} (`{name}`)"

    return CODE_OR_LINK.sub(replace, markdown)
