import numpy as np
import optax

import ddpkit
from ddpkit.strategies.engine.dispatch import Throttled


def test_on_simulated_devices_a_call_waits_for_the_one_before(devices):
    events = []

    class Output:
        def block_until_ready(self):
            events.append("finished")

    def compiled():
        events.append("started")
        return Output()

    compiled.lower = None
    paced = Throttled(compiled, devices)
    for _ in range(3):
        paced()
    assert events == ["started", "finished", "started", "finished", "started"]


def test_hundreds_of_steps_that_nobody_waits_for(devices):
    strategy = ddpkit.parallelize(
        lambda w, batch: (w - batch["y"]) ** 2, optax.sgd(0.1), "ddp", devices
    )
    state, batch = strategy.place(0.0), strategy.place_batch({"y": np.arange(8.0)})
    for _ in range(500):
        state, _ = strategy.step(state, batch)
    np.testing.assert_allclose(strategy.gather(state), 3.5, rtol=1e-5)
