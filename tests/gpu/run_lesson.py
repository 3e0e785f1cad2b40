"""Run the cells on stdin, and show them a GPU's programs. See test_lessons_on_gpus.py."""

import json
import sys
from types import SimpleNamespace

import jax
import numpy as np
from IPython.core.interactiveshell import InteractiveShell
from jax._src import compiler
from jaxlib import xla_client

from ddpkit.costs.absent_gpus import absent_gpus
from ddpkit.costs.gpus import GPUS
from ddpkit.costs.rehearsal import _UNTUNED
from ddpkit.strategies.engine.dispatch import compiler_options

programs = {}  # by their source: lessons ask for one program's traffic, and then for its memory


def for_gpus(lowered, options=None):
    source = lowered.as_text(), repr(options)
    if source not in programs:
        programs[source] = compiled(lowered.compiler_ir(), options)
    return programs[source]


def compiled(module, options):
    counts = [
        module.operation.attributes[f"mhlo.num_{x}"].value for x in ("replicas", "partitions")
    ]
    name = module.operation.attributes["sym_name"].value
    gpus = absent_gpus(GPUS[sys.argv[1]], int(np.prod(counts)))
    options = options or (
        compiler_options(gpus) if name == "jit___call__" else {}
    )  # a strategy's step
    asked = compiler.get_compile_options(
        *counts, np.reshape(gpus, counts), env_options_overrides={**_UNTUNED, **options}
    )
    program = gpus[0].client.compile(module, xla_client.DeviceList(tuple(gpus)), asked)
    return SimpleNamespace(
        as_text=lambda: program.hlo_modules()[0].to_string(),
        memory_analysis=program.get_compiled_memory_stats,
    )


jax.stages.Lowered.compile = for_gpus
shell = InteractiveShell.instance(colors="nocolor")
failed = [cell for cell in json.load(sys.stdin) if not shell.run_cell(cell).success]
assert programs
sys.exit("\n".join(f"FAILED: ...{cell[-300:]}" for cell in failed) or 0)
