"""Data, tensor and pipeline parallelism on one mesh; and each of the last two alone."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from jax import lax
from jax.sharding import Mesh

from ddpkit.devices import Device
from ddpkit.errors import UsageError, either
from ddpkit.models.layered import WHOLE, LayeredModel, ends
from ddpkit.sharding import DATA_AXIS, STAGE_AXIS, TENSOR_AXIS, Batch, make_mesh
from ddpkit.strategies.ddp import DDP
from ddpkit.strategies.layout import Cut, Layout
from ddpkit.strategies.objective import Objective, accumulate, total_weight
from ddpkit.strategies.options import COMMON, SUMMING
from ddpkit.strategies.partition import partition
from ddpkit.strategies.pipeline import Stage, run_pipeline
from ddpkit.strategies.schedules import Timetable, timetable
from ddpkit.strategies.state import Result, State
from ddpkit.strategies.tensor import DeviceSplit, require_splittable, tensor_cuts

# Tensor parallelism talks the most, so it comes last, where devices are next to each other.
AXES = (DATA_AXIS, STAGE_AXIS, TENSOR_AXIS)


class Hybrid(DDP):
    """Examples are split along the data axis, layers along stage, and matrices along tensor."""

    name = "hybrid"
    supports = COMMON | SUMMING | {"mesh", "microbatches", "schedule"}
    own_axis: ClassVar[str | None] = None  # takes all the devices when no mesh is given
    schedule: str | None = None  # None when there is no pipeline

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options, stages = self.options, self.mesh.shape[STAGE_AXIS]
        for loss_fn in (self.loss_fn, options.eval_fn or self.loss_fn):
            if not isinstance(loss_fn, LayeredModel):
                raise UsageError(
                    f"the strategy {self.name} must see the model's layers: pass gpt_loss(config) "
                    "or another LayeredModel, or use the strategy zero3, which takes any loss_fn"
                )
            require_splittable(loss_fn, self.mesh.shape[TENSOR_AXIS])
        if self.schedule or stages > 1 or options.microbatches or options.schedule:
            self.schedule = options.schedule or self.schedule or "1f1b"
            self.microbatches = options.microbatches or stages
            self.timetable: Timetable = timetable(self.schedule, stages, self.microbatches)

    def make_mesh(self, devices: list[Device]) -> Mesh:
        n, own = len(devices), self.own_axis
        sizes = self.options.mesh or ({own: n} if own else {})
        allowed = (DATA_AXIS, own) if own else AXES
        written = ",".join(f"{axis}={size}" for axis, size in sizes.items())
        inner = 2 if n % 2 == 0 else 1
        example = f"data={n // inner},{own or TENSOR_AXIS}={inner}"
        if not sizes:
            raise UsageError(f"the strategy hybrid needs a mesh for its {n} devices: try {example}")
        for axis, size in sizes.items():
            if axis not in AXES or not (hasattr(size, "__index__") and size >= 1):
                raise UsageError(
                    f"the mesh has {axis}={size}: give {either(AXES)} a whole number of 1 or "
                    f"more, as in {example}"
                )
            if axis not in allowed and size > 1:
                raise UsageError(f"the strategy {self.name} has no {axis} axis: use hybrid")
        if (needed := math.prod(sizes.values())) != n:
            raise UsageError(
                f"the mesh {written} needs {needed} devices, but there are {n}: "
                f"use {needed} devices, or a mesh such as {example}"
            )
        return make_mesh(devices, **{axis: sizes.get(axis, 1) for axis in AXES})

    def layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        model, stages = self._layered(self.loss_fn), self.mesh.shape[STAGE_AXIS]
        cuts = tensor_cuts(model, name, shape, self.mesh.shape[TENSOR_AXIS])
        if self.schedule and name.partition("/")[0] == "blocks":
            costs = [1] * shape[0] if model.layer_costs is None else model.layer_costs
            if len(costs) != shape[0]:
                raise UsageError(f"{len(costs)} layer_costs for {shape[0]} layers: give one each")
            cuts.append(Cut(0, STAGE_AXIS, partition(costs, stages)))
            self.note(f"Layers in each stage: {', '.join(map(str, cuts[-1].sizes))}.")
        return Layout(shape, tuple(cuts))

    def on_device(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        model = self._layered(objective.loss_fn)
        if self.schedule:
            result = self._through_pipeline(model, state, batch, train)
        else:
            result = replace(objective, loss_fn=model).local(state, batch, train)
        if train and self.mesh.shape[DATA_AXIS] > 1:
            result = result._replace(grads=self.all_reduce(result.grads, DATA_AXIS))
        return result

    def _through_pipeline(
        self, model: LayeredModel, state: State, batch: Batch, train: bool
    ) -> Result:
        cuts = (cut for _, layout in state.layouts.by_name for cut in layout.cuts)
        sizes = next(cut.sizes for cut in cuts if cut.mesh_axis == STAGE_AXIS)
        stage = Stage(model, Objective(model, self.options), sizes, total_weight(batch))
        table = (
            self.timetable if train else timetable("gpipe", len(sizes), self.microbatches, False)
        )
        grads, metrics, _ = accumulate(
            lambda part: run_pipeline(stage, table, state, part), batch, self.options.accumulate
        )
        if train:  # the first and last stage both used the embedding: one parameter, one sum
            grads = {**grads, **self.all_reduce(ends(grads), STAGE_AXIS)}
        return Result(grads, lax.psum(metrics, STAGE_AXIS), None)

    def _layered(self, model: Any) -> LayeredModel:
        """The model as one device of this mesh runs it."""
        split = WHOLE
        if self.mesh.shape[TENSOR_AXIS] > 1:
            # A send involves every device of the mesh, but stages take different branches. So
            # the chosen all-reduce carries activations under `tensor` alone.
            all_reduce = self.all_reduce if self.own_axis == TENSOR_AXIS else lax.psum
            split = DeviceSplit(TENSOR_AXIS, all_reduce)
        return replace(model, split=split, remat=self.options.remat or model.remat)


class Tensor(Hybrid):
    """Every device holds a slice of each layer."""

    name = "tensor"
    supports = COMMON | {"all_reduce", "mesh"}
    own_axis = TENSOR_AXIS


class GPipe(Hybrid):
    """A pipeline that runs all forward passes, and then all backward passes."""

    name = "gpipe"
    supports = COMMON | {"all_reduce", "mesh", "microbatches"}
    own_axis = STAGE_AXIS
    schedule = "gpipe"


class OneFOneB(GPipe):
    """A pipeline that alternates forward and backward passes, and so holds fewer microbatches."""

    name = "1f1b"
    schedule = "1f1b"
