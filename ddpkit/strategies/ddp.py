"""Data parallelism: each device takes some of the examples, and the gradients are summed."""

from jax import lax

from ddpkit.collectives import AllReduce, find_all_reduce
from ddpkit.fusion import compressed, fused
from ddpkit.options import Options
from ddpkit.sharding import DATA_AXIS, PyTree
from ddpkit.strategies.technique import Technique


def data_parallel(all_reduce: AllReduce = lax.psum) -> Technique:
    """Every device holds a replica of the model. One all-reduce a step keeps the replicas equal."""

    def sum_gradients(grads: PyTree, layouts: PyTree) -> PyTree:
        # This is a sum, because each device has divided its loss by the global batch's weight.
        return all_reduce(grads, DATA_AXIS) if lax.axis_size(DATA_AXIS) > 1 else grads

    return Technique(DATA_AXIS, batch_axis=0, reduce=sum_gradients)


def chosen_all_reduce(options: Options) -> AllReduce:
    """The all-reduce that the options ask for, with its buckets and its compression."""
    all_reduce = find_all_reduce(options.all_reduce)
    if options.bucket_bytes:
        all_reduce = fused(all_reduce, options.bucket_bytes)
    return compressed(all_reduce, options.compress) if options.compress else all_reduce
