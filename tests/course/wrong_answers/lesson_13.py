import math

import numpy as np
from jax import lax


def order(ahead_of):
    def run(stage, stages, microbatches):
        ahead = ahead_of(stage, stages, microbatches)
        return "F" * ahead + "BF" * (microbatches - ahead) + "B" * ahead

    return run


WRONG = {
    "13.1": [
        (lambda stages, percent: (stages - 1) * (100 - percent) // percent, "too few"),
        (lambda stages, percent: math.ceil((stages - 1) * 100 / percent), "more than are needed"),
    ],
    "13.2": [
        (lambda grads: grads, "drift apart"),
        (lambda grads: grads | {"table": lax.pmean(grads["table"], "stage")}, "averaged"),
        (lambda grads: lax.psum(grads, "stage"), "different layers"),
    ],
    "13.3": [
        (order(lambda stage, stages, microbatches: microbatches), "holds more"),
        (order(lambda stage, stages, microbatches: 1), "would wait"),
        (order(lambda stage, stages, microbatches: stages - stage), "2 of each letter"),
    ],
    "13.4": [
        (lambda costs, stages: math.ceil(sum(costs) / stages), "no split"),
        (lambda costs, stages: max(map(sum, np.array_split(costs, stages))), "is lighter"),
    ],
}
