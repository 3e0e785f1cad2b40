"""Map-reduce: apply a function to every item, then combine the results two at a time."""

from collections.abc import Callable, Iterable
from typing import Any

from ddpkit.actors.common import Client
from ddpkit.errors import UsageError


def map_reduce(
    client: Client,
    map_fn: Callable[[Any], Any],
    reduce_fn: Callable[[Any, Any], Any],
    items: Iterable[Any],
) -> Any:
    """`functools.reduce(reduce_fn, map(map_fn, items))`, computed by the workers.

    `reduce_fn` must be associative, and need not be commutative. Results are paired by their index
    in `items` and not by the order in which they finish, so even the rounding is the same for any
    number of workers. Only the final value comes back to the caller.
    """
    # Without pure=False, Dask runs equal calls once and gives every consumer the same object.
    level = client.map(map_fn, list(items), pure=False)
    if not level:
        raise UsageError("map_reduce got no items: give it at least one")
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        unpaired = level[-1:] if len(level) % 2 else []
        level = [client.submit(reduce_fn, a, b, pure=False) for a, b in pairs] + unpaired
    return level[0].result()
