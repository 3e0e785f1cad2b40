"""A setting is one field of a dataclass. Its flag, its help and its check all come from there."""

import math
from collections.abc import Callable, Collection
from dataclasses import field, fields
from typing import Any, NamedTuple

from ddpkit.errors import UsageError, either
from ddpkit.utils.limits import LIMITS, require_within


class Rule(NamedTuple):
    """Which values a setting takes, as a test and in words."""

    holds: Callable[[Any], bool]
    needed: str


COUNT = Rule(lambda x: hasattr(x, "__index__") and x >= 1, "a whole number of 1 or more")
POSITIVE = Rule(lambda x: 0 < x < math.inf, "a number above 0")


def one_of(choices: Collection[Any]) -> Rule:
    return Rule(lambda x: x in list(choices), either(choices))


def setting(
    default: Any, text: str, metavar: str = "N", rule: Rule | None = None, **tags: Any
) -> Any:
    """A field that is also a flag of `ddpkit train`, with `text` as its help."""
    return field(default=default, metadata={"help": text, "metavar": metavar, "rule": rule, **tags})


def tagged(kind: Any, tag: str) -> tuple[str, ...]:
    """The names of a dataclass's settings that carry `tag`."""
    return tuple(each.name for each in fields(kind) if each.metadata.get(tag))


def check_settings(settings: Any, spelled: Callable[[str], str] = str) -> None:
    """Refuse the first value that breaks its rule. None stands for a setting that is not given."""
    for each in fields(settings):
        rule, value = each.metadata.get("rule"), getattr(settings, each.name)
        if rule and value is not None and not rule.holds(value):
            raise UsageError(f"{spelled(each.name)} is {value!r}: use {rule.needed}")
        if each.name in LIMITS:
            require_within(each.name, value, spelled(each.name))
