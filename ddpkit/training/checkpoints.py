"""Save a strategy's state, and restore it under any strategy on any devices.

Each process writes and reads only the shards that its own devices hold.
"""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpkit.errors import UsageError
from ddpkit.sharding import PyTree, leaf_name, named_leaves, to_host
from ddpkit.strategies import State, Strategy
from ddpkit.strategies.engine import shards
from ddpkit.strategies.engine.params import is_inexact
from ddpkit.strategies.engine.validation import require_not_donated
from ddpkit.training import checkpoint_files as files
from ddpkit.training.checkpoint_files import Damaged, Writer
from ddpkit.training.checkpoint_files import list_checkpoints as list_checkpoints

_PARTS = ("params", "opt_state", "model_state", "step", "loss_scale")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's contents, or only their shapes, by names such as "params/blocks/up/kernel"."""

    path: Path
    step: int
    leaves: dict[str, Any]

    def part(self, part: str) -> dict[str, Any]:
        """The leaves of one field of the state, such as "params"."""
        return {name: x for name, x in self.leaves.items() if name.split("/")[0] == part}

    def fill(self, part: str, template: PyTree) -> PyTree:
        """The stored `part` in the structure, shapes and dtypes of `template`."""
        stored = self.part(part)
        # A leaf that is not an array, such as an activation function, is not stored.
        wanted = {n: x for n, x in named_leaves({part: template}).items() if _is_array(x)}
        for name in wanted.keys() & stored.keys():  # frozen weights may follow the precision
            types = {str(stored[name].dtype), str(wanted[name].dtype)}
            may_change = part == "params" or wanted[name].dtype == np.float32
            if may_change and types <= {"float32", "float16", "bfloat16"}:
                stored[name] = _as_type(stored[name], wanted[name].dtype)
        for name in {**wanted, **stored}:
            has, needs = _describe(stored.get(name)), _describe(wanted.get(name))
            if has != needs:
                other = "optimizer" if part == "opt_state" else "model"
                raise UsageError(
                    f"the checkpoint {self.path} is of another {other}: for {name} it has {has}, "
                    f"where {needs} is needed; use the {other} that it was saved with"
                )
        filled = jax.tree.map_with_path(
            lambda at, x: stored.get(leaf_name(at), x), {part: template}
        )
        return filled[part]


def save(path: str | Path, strategy: Strategy, state: State, keep: int | None = None) -> Path:
    """Add a checkpoint to the folder `path`, and return where it is. All processes call this.

    Earlier checkpoints stay, unless `keep` says how many of the newest are enough. A state that
    holds NaN is saved with a warning, and takes no earlier one's place. A folder that holds other
    things is refused.
    """
    folder = files.local_path(path)
    files.require_shared(folder)
    arrays, shapes = to_store(strategy, state)
    finite = is_finite(arrays)
    with Writer(folder) as writer:
        saved = start_saving(writer, arrays, shapes, keep if finite else None)
    if not finite:
        warnings.warn(
            f"the state saved in {saved} holds NaN or infinity, so all earlier checkpoints are "
            "kept: restore one of those, by its own path",
            stacklevel=2,
        )
    return saved


def restore(
    path: str | Path, strategy: Strategy, params: PyTree, model_state: PyTree = None
) -> State:
    """The state last saved in `path`, on the strategy's devices. `params` gives only the shapes.

    `path` is a folder of `fit` or `save`, or one checkpoint in it. If the newest checkpoint is
    damaged, the one before is used, with a warning. With `has_state=True`, pass `model_state` too.
    A hyperparameter in the optimizer's state, as with `optax.inject_hyperparams`, comes back as it
    was saved, with a warning if the new optimizer's differs.
    """
    return place(find_newest(path), strategy, params, model_state)


def load_params(folder: str | Path, like: PyTree) -> PyTree:
    """The trained parameters in a folder of `fit` or `save`, as NumPy arrays.

    This needs no strategy and no optimizer, and gives what `strategy.gather` gave. `like` gives the
    tree's structure: the initial parameters, their shapes, or the function that creates them.
    Leaves that are not arrays are kept. With several processes, all call this.
    """
    return _load_part(folder, "params", like)


def load_model_state(folder: str | Path, like: PyTree) -> PyTree:
    """As `load_params`, for the model state, such as BatchNorm's statistics."""
    return _load_part(folder, "model_state", like)


def _load_part(folder: str | Path, part: str, like: PyTree) -> PyTree:
    checkpoint = find_newest(folder)
    stored = checkpoint.part(part)

    def with_stored_dtype(path: Any, x: Any) -> Any:  # master weights keep their 32 bits
        saved = stored.get(leaf_name(path))
        if saved is None:
            return x
        return jax.ShapeDtypeStruct(getattr(x, "shape", saved.shape), saved.dtype)

    template = jax.tree.map_with_path(with_stored_dtype, {part: shards.shapes_of(like)})[part]
    return replace(checkpoint, leaves=files.load(checkpoint.path, stored)).fill(part, template)


def place(
    checkpoint: Checkpoint, strategy: Strategy, params: PyTree, model_state: PyTree = None
) -> State:
    """Read a checkpoint from `find_newest` straight onto the strategy's devices."""
    template = strategy.abstract_state(params, model_state)
    filled = {part: checkpoint.fill(part, getattr(template, part)) for part in _PARTS[:-1]}
    # Only float16 has a loss scale, and a run may change its precision.
    scaled = template.loss_scale and checkpoint.part("loss_scale")
    scale = checkpoint.fill("loss_scale", template.loss_scale) if scaled else None
    _warn_of_stored_hyperparams(checkpoint, strategy, template)
    prepared = strategy.prepare(State(**filled, loss_scale=scale, roles=template.roles))

    def read_shards(wanted: State) -> State:
        named, fresh = by_name(wanted), by_name(prepared)
        found = files.load(checkpoint.path, {n: named[n] for n in named if n in checkpoint.leaves})
        arrays = (found[n] if n in found else shards.put_shards(fresh[n], named[n]) for n in named)
        parts = jax.tree.unflatten(jax.tree.structure(_parts(wanted)), arrays)
        return replace(wanted, **parts)

    return strategy.assemble(prepared, read_shards, fresh=False)


def to_store(strategy: Strategy, state: State) -> tuple[State, State]:
    """The arrays of a checkpoint, which may end in padding, and their true shapes."""
    require_not_donated(state)
    return shards.pack(state, strategy.mesh)


def start_saving(writer: Writer, arrays: State, shapes: State, keep: int | None) -> Path:
    """Start to write what `to_store` gave, and return the checkpoint's path."""
    return writer.start(by_name(arrays), by_name(shapes), int(to_host(arrays.step)), keep)


def by_name(state: State) -> dict[str, Any]:
    """A state's arrays, by the names that they have in a checkpoint."""
    leaves = named_leaves(_parts(state))
    if len(leaves) != len(jax.tree.leaves(state)):
        raise UsageError("two leaves of the state have one name: take the / out of its keys")
    return {name: x for name, x in leaves.items() if _is_array(x)}


def is_finite(state: State) -> bool:
    """Whether a state is healthy. A frozen mask or a best loss so far may be infinite."""

    def floats(tree: PyTree) -> list[Any]:
        return [x for x in jax.tree.leaves(tree) if _is_array(x) and is_inexact(x)]

    moments = [x for x in floats(state.opt_state) if x.ndim]
    rest = [x for x in floats(state.opt_state) if not x.ndim] + floats(state.model_state)
    numbers = floats(state.roles.trainable(state.params)) + moments
    # A sum is the quickest check, but it may overflow. An array that fails it is checked in full.
    suspects = [x for x, fine in zip(numbers, _finite_sums(numbers), strict=True) if not fine]
    finite = all(jnp.isfinite(x).all() for x in suspects)
    return finite and not any(jnp.isnan(x).any() for x in rest)


_finite_sums = jax.jit(lambda arrays: [jnp.isfinite(x.sum()) for x in arrays])


def find_newest(folder: str | Path) -> Checkpoint:
    """The newest intact checkpoint, with only the shapes of its arrays.

    `folder` is that of a run, that of its checkpoints, or one checkpoint.
    """
    folder = files.local_path(folder)
    found = list_checkpoints(folder / files.SUBFOLDER) or list_checkpoints(folder)
    if (folder / files.METADATA).exists():
        found = [folder]
    if not found:
        raise UsageError(f"there is no checkpoint in {folder}: give the folder that was saved to")
    damage: list[Damaged] = []
    for path in reversed(found):
        try:
            checkpoint = Checkpoint(path, *files.verified(path))
        except Damaged as error:
            damage.append(error)
            continue
        for passed_over in damage:
            warnings.warn(f"{passed_over}: using the earlier {path}", stacklevel=3)
        return checkpoint
    raise Damaged(f"{damage[0]}, and no earlier one is whole: put back a copy, or start again")


def read_newest(folder: Path, only: str = "") -> Checkpoint:
    """As `find_newest`, with the NumPy arrays whose names start with `only`."""
    checkpoint = find_newest(folder)
    wanted = {name: x for name, x in checkpoint.leaves.items() if name.startswith(only)}
    return replace(checkpoint, leaves=files.load(checkpoint.path, wanted))


def holds_saved_checkpoints(folder: Path) -> bool:
    """Whether `save` has written to `folder`."""
    return any((path / files.METADATA).exists() for path in list_checkpoints(folder))


def _warn_of_stored_hyperparams(
    checkpoint: Checkpoint, strategy: Strategy, template: State
) -> None:
    """optax.inject_hyperparams keeps settings in the state, where they outlive the optimizer."""
    leaves = checkpoint.leaves
    names = [name for name in leaves if name.startswith("opt_state/") and "/hyperparams/" in name]
    # A hyperparameter with a state of its own follows a schedule, which sets it at every step.
    states = {name: name.replace("/hyperparams/", "/hyperparams_states/") + "/" for name in names}
    fixed = [name for name in names if not any(each.startswith(states[name]) for each in leaves)]
    if not fixed:
        return
    stored = files.load(checkpoint.path, {name: leaves[name] for name in fixed})

    def settings() -> dict[str, Any]:  # Under jit, the rest of the fresh state is never allocated.
        shapes = template.roles.trainable(template.params)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        fresh = named_leaves({"opt_state": strategy.optimizer.init(zeros)})
        return {name: fresh[name] for name in fixed}

    for name, asked in jax.jit(settings)().items():
        if not np.array_equal(asked, stored[name]):
            warnings.warn(
                f"the checkpoint's {name.rpartition('/')[2]} of {stored[name]!s} holds, and not "
                f"the optimizer's {np.asarray(asked)!s}, since it is part of the state: to change "
                "it, set it in the hyperparams of gather_state(state).opt_state, and place_state",
                stacklevel=4,
            )


def _parts(state: State) -> dict[str, PyTree]:
    return {part: getattr(state, part) for part in _PARTS}


def _as_type(x: Any, dtype: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, dtype)
    return np.asarray(x, dtype)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and getattr(leaf.dtype, "kind", "") not in ("O", "S", "U")


def _describe(leaf: Any) -> str:
    return "nothing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
