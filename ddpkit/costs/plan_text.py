"""Format a plan as the text that `ddpkit plan` prints."""

import textwrap
from collections.abc import Sequence

from ddpkit.costs.choices import Choice, Problem
from ddpkit.costs.memory import unit_for
from ddpkit.utils.tables import format_table

MAX_HYBRIDS = 5
WIDTH = 96


def shortlist(plan: Sequence[Choice]) -> list[Choice]:
    """Every strategy, but only the best few of the meshes for `hybrid`."""
    left_out = [choice for choice in plan if choice.how.strategy == "hybrid"][MAX_HYBRIDS:]
    return [choice for choice in plan if choice not in left_out]


def as_text(problem: Problem, plan: Sequence[Choice], enough: Choice | None) -> str:
    """The whole report. `enough` is a choice that fits, on more devices if necessary."""
    shown = shortlist(plan)
    heading = (
        f"{problem.params:,} parameters, {problem.optimizer} in {problem.precision} precision, "
        f"on {problem.devices:,} × {problem.memory_gb:g} GB."
    )
    if isinstance(problem.model, int):
        notes = (
            "Ranked by traffic, then simplicity. A count says nothing of activations, so leave "
            "room for them; give the model's shape to have them counted, and to see tensor and "
            "pipeline layouts. The commands train the default model until you add that shape."
        )
    else:
        model, hardware = problem.model, problem.hardware
        heading += (
            f"\nA step is {problem.base.batch_size:,} examples of {model.context:,} tokens, "
            f"from a vocabulary of {model.vocab_size:,}."
        )
        notes = (
            f"Ranked by modelled time, then simplicity: {hardware.tflops:g} TFLOP/s, "
            f"{hardware.link:g} GB/s within a machine of {hardware.machine_size} and "
            f"{hardware.network:g} GB/s between machines. The total adds estimated activations "
            "and buffers to the state, so leave a margin."
        )
    if len(shown) < len(plan):
        notes += f" {len(plan) - len(shown)} worse meshes for hybrid are in the JSON."
    return "\n\n".join(
        [heading, _table(shown), textwrap.fill(notes, WIDTH), _advice(shown, enough)]
    )


def _table(choices: list[Choice]) -> str:
    unit, size = unit_for(max(choice.memory.total for choice in choices))
    rows = [["", "strategy", f"state {unit}", f"total {unit}", f"sent {unit}", "step ms", "fits"]]
    for rank, choice in enumerate(choices, 1):
        counts = choice.memory.state, choice.memory.total, choice.bytes_sent
        figures = [_figure(count / size) for count in counts]
        time = _figure(1e3 * (choice.seconds or 0))
        rows.append([str(rank), choice.label, *figures, time, "yes" if choice.fits else "no"])
    if choices[0].seconds is None:  # no activations, so no total and no time
        rows = [[row[i] for i in (0, 1, 2, 4, 6)] for row in rows]
    return "\n".join(format_table(rows, left=(1,)))


def _advice(shown: list[Choice], enough: Choice | None) -> str:
    if shown[0].fits:
        fitting = [(rank, choice) for rank, choice in enumerate(shown, 1) if choice.fits]
        return "\n".join(f"{rank}: {choice.command}" for rank, choice in fitting)
    if enough is None:
        return (
            "Nothing fits, and more devices would not help: use devices with more memory, "
            "a smaller model or a shorter context."
        )
    return f"Nothing fits. {enough.how.devices:,} devices would:\n{enough.command}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
