"""Find the reader's own code in the traceback of an answer that raised."""

import ast
import linecache
import sysconfig
import traceback
from pathlib import Path

from ddpkit.resources import PACKAGE


def where_it_raised(error: BaseException | None) -> str:
    """The reader's line nearest to the error, on a line of its own; "" if there is none."""
    if error is None:
        return ""
    # An error in a backward pass has the forward line only in its cause. JAX records the whole
    # stack there, down from the reader's call of `grade`, which is still running.
    if in_cause := where_it_raised(error.__cause__):
        return in_cause
    running = {(frame.filename, frame.lineno) for frame in traceback.extract_stack()}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if _is_user_code(frame) and (frame.filename, frame.lineno) not in running:
            return f"\nIn {frame.name}, at line {frame.lineno}: {frame.line}"
    return ""


def code_follows_the_raise(error: BaseException) -> bool:
    """Whether the `raise` statement that threw `error` has more statements after it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    try:
        tree = ast.parse("".join(linecache.getlines(frame.filename)))
    except SyntaxError:
        return False
    bodies = [body for node in ast.walk(tree) if isinstance(body := getattr(node, "body", 0), list)]
    return any(
        isinstance(statement, ast.Raise) and statement.lineno == frame.lineno
        for body in bodies
        for statement in body[:-1]
    )


def _is_user_code(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    stdlib = sysconfig.get_path("stdlib")
    is_library = path.is_relative_to(PACKAGE) or path.is_relative_to(stdlib)
    return bool(frame.line) and not installed and not is_library
