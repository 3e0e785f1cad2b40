"""`ddpkit rehearse`."""

import json
import math
import sys
from typing import Annotated, Any

import typer

from ddpkit.cli.flags import option, with_settings
from ddpkit.costs.gpus import GPUS, find_gpu
from ddpkit.errors import UsageError, either
from ddpkit.training.config import TrainConfig
from ddpkit.utils.settings import tagged

_DATA_FLAGS = ("data", "text_field", "tokenizer")
_MODEL_FLAGS = ("model", "init_from", "lora", "layers", "heads", "width", "context", "dropout")
_STEP_FLAGS = ("batch_size", "optimizer", "strategy", "bucket_mb", *tagged(TrainConfig, "option"))


@with_settings(*_DATA_FLAGS, *_MODEL_FLAGS, *_STEP_FLAGS)
def rehearse(
    gpu: Annotated[str, option(f"{either(GPUS)}.", "NAME")] = "H100",
    devices: Annotated[int | None, option("GPUs in all.  [default: 8, or those of --mesh]")] = None,
    vocab_size: Annotated[int | None, option("Tokens, in place of those of --data.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a report.")] = False,
    **given: Any,
) -> None:
    """Compile a step of `train` for GPUs that you need not have: its memory and its traffic."""
    spec, config = find_gpu(gpu), TrainConfig(**given, devices=devices)
    if vocab_size is not None and given.keys() & {"data", "tokenizer", "init_from"}:
        raise UsageError(
            "--data, --tokenizer and --init-from decide the vocabulary: leave out --vocab-size"
        )

    import jax

    from ddpkit.costs.absent_gpus import absent_gpus
    from ddpkit.costs.rehearsal import rehearse_strategy
    from ddpkit.training.model import cast_frozen, describe
    from ddpkit.training.runs import make_strategy

    jax.config.update("jax_platforms", "cpu")  # Leave any real GPU and its memory alone.
    gpus = absent_gpus(spec, devices or (math.prod(config.mesh.values()) if config.mesh else 8))
    model = describe(config, vocab_size)
    tokens = jax.ShapeDtypeStruct((config.batch_size, model.context), "int32")
    batch = {"inputs": tokens, "targets": tokens}
    if config.dropout:
        batch["key"] = jax.ShapeDtypeStruct((config.batch_size, 2), "uint32")
    strategy = make_strategy(config, model, gpus)
    if sys.stderr.isatty():
        print("Compiling...", file=sys.stderr)
    result = rehearse_strategy(
        strategy, spec, cast_frozen(strategy.half_dtype, model, model.shapes()), batch
    )
    print(json.dumps(result.as_json(), indent=2) if as_json else result)
