"""The error for a run whose numbers stop being finite, with the likely cause."""

from collections.abc import Collection, Sequence

_LOWER_RATE = "start a new run with a lower learning rate"


class Diverged(ArithmeticError):
    """The loss, the gradient or the weights stopped being finite numbers."""

    exit_status = 1
    blames_learning_rate = False


def diverged(what: str, remedy: str = _LOWER_RATE) -> Diverged:
    """`what` says which number is not finite, and `remedy` what to do about it."""
    error = Diverged(
        f"training diverged to NaN or infinity: {what}. Earlier checkpoints are untouched; {remedy}"
    )
    error.blames_learning_rate = remedy == _LOWER_RATE
    return error


def bad_data(step: int, arrays: Collection[str]) -> Diverged:
    """For a step that failed on the first batch with non-finite values in these arrays."""
    where = ", ".join(map(repr, sorted(arrays))) or "the examples of another process"
    return diverged(
        f"the batch of step {step} holds NaN or infinity in {where}",
        "repair or leave out those examples",
    )


def bad_step(what: str, step: int, arrays: Collection[str], losses: Sequence[float]) -> Diverged:
    """For another failed step. `arrays` of its batch are not finite; `losses` came before."""
    if step == 1:
        return diverged(
            f"{what}, before any update",
            "check the initial parameters, and look in loss_fn for an operation such as log(0), "
            "0 / 0, the norm of zeros or an overflow of float16",
        )
    if arrays:  # earlier batches held such values too, and the loss masked them
        return diverged(
            f"{what}, whose batch holds NaN or infinity in {min(arrays)!r}",
            f"check that loss_fn masks those values, and if it does, {_LOWER_RATE}",
        )
    if len(losses) > 2 and losses[-1] <= losses[0]:  # a rate that is too high drives the loss up
        return diverged(
            f"{what}, although the loss had not been growing",
            "look in that step's batch for an example that loss_fn cannot take, such as a label "
            f"out of range, and if there is none, {_LOWER_RATE}",
        )
    return diverged(what)


def loss_scale_exhausted(step: int) -> Diverged:
    """For a float16 step that was skipped although the loss scale can fall no further."""
    return diverged(
        f"float16 skipped step {step}, since its gradient is not finite even at a loss scale of 1",
        "use the precision bfloat16 or float32, and if that fails too, look for an operation with "
        "no finite gradient, such as the norm of zeros, or for NaN in the data",
    )
