import math
from functools import partial


def staleness(events, counts=("push",), extra=0):
    clock, pulled, found = 0, {}, []
    for kind, worker in events:
        if kind == "push":
            found.append(clock - pulled[worker] + extra)
        clock += kind in counts
        pulled[worker] = clock
    return found


def merge_unweighted(a, b):
    return a[0] + b[0], (a[1] + b[1]) / 2, (a[2] + b[2]) / 2


def merge_without_the_gap(a, b):
    count = a[0] + b[0]
    return count, (a[0] * a[1] + b[0] * b[1]) / count, (a[0] * a[2] + b[0] * b[2]) / count


def next_job(rungs, running, eta, order=reversed, nan=math.inf, look_at_running=True):
    taken = {(trial, k) for k, rung in enumerate(rungs) for trial in rung}
    taken |= running if look_at_running else set()
    for k in order(range(len(rungs) - 1)):
        losses = {trial: nan if math.isnan(loss) else loss for trial, loss in rungs[k].items()}
        for trial in sorted(losses, key=losses.get)[: len(losses) // eta]:
            if (trial, k + 1) not in taken:
                return trial, k + 1
    return sum(k == 0 for _, k in taken), 0


WRONG = {
    "18.1": [
        (partial(staleness, extra=1), "1 too large"),
        (partial(staleness, counts=("pull", "push")), "Pulls were counted"),
    ],
    "18.2": [(merge_unweighted, "without their counts"), (merge_without_the_gap, "the gap")],
    "18.3": [
        (partial(next_job, look_at_running=False), "already running"),
        (partial(next_job, order=list), "higher rung"),
        (partial(next_job, nan=math.nan), "NaN must rank last"),
    ],
}
