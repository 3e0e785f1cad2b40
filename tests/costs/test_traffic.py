from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit import plots, traffic
from ddpkit.collectives import ALL_REDUCES, find_all_reduce
from ddpkit.costs.network import all_reduce_steps
from ddpkit.costs.traffic import UncountedTraffic
from ddpkit.errors import UsageError
from ddpkit.fusion import compressed, fused
from ddpkit.plots.notebook import draw_reports
from ddpkit.sharding import make_mesh

pytestmark = pytest.mark.filterwarnings("error::ddpkit.costs.traffic.UncountedTraffic")
SIZE = 840  # divisible by 1 to 8
BYTES = 4 * SIZE


def under_pmap(fn, devices, size=SIZE):
    mapped = jax.pmap(lambda x: fn(x, "data"), axis_name="data", devices=devices)
    return traffic(mapped, np.ones((len(devices), size), np.float32))


def on_a_mesh(fn, devices, **sizes):
    mesh = make_mesh(devices, **sizes)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    return traffic(mapped, np.ones(mesh.shape["data"] * SIZE, np.float32))


def shift(x):
    return lax.ppermute(x, "data", [(0, 1), (1, 0)])


@pytest.mark.parametrize(
    ("name", "n", "arrays_sent", "steps"),
    [
        *[("psum", 8, 14 / 8, 14), ("ring", 8, 14 / 8, 14), ("halving", 8, 14 / 8, 6)],
        *[("tree", 8, 3, 6), ("doubling", 8, 3, 3), ("server", 8, 7, 14)],
        *[("psum", 6, 10 / 6, 10), ("ring", 6, 10 / 6, 10), ("halving", 6, 1.5 + 1, 6)],
        *[("tree", 6, 3, 6), ("doubling", 6, 2 + 1, 4), ("server", 6, 5, 10)],
        *[("ring", 2, 1, 2), ("ring", 1, 0, 0), ("psum", 1, 0, 0)],
    ],
)
def test_textbook_counts_and_the_model_message_for_message(devices, name, n, arrays_sent, steps):
    report = under_pmap(find_all_reduce(name), devices[:n])
    assert report.bytes_sent == round(arrays_sent * BYTES)
    assert report.step_count == steps
    assert not report.notes
    assert not any(op.inserted for op in report.ops)
    modelled = [
        sorted((a, b, step.bytes) for a, b in step.pairs)
        for step in all_reduce_steps(name, n, BYTES)
        for _ in range(step.repeats)
    ]
    assert [sorted(step) for step in report.steps()] == modelled


def test_the_rings_padding_is_sent_too(devices):
    assert under_pmap(ALL_REDUCES["ring"], devices, size=10).bytes_sent == 14 * 2 * 4


def test_every_built_in_collective_on_the_axes_of_a_mesh(devices):
    def talk(x):
        return (
            lax.psum((x, x[:40].astype(jnp.int32)), "data"),
            lax.all_gather(x, "tensor", tiled=True),
            lax.psum_scatter(x, "data", tiled=True),
            lax.all_to_all(x, "data", 0, 0, tiled=True),
            lax.ppermute(x, "data", [(0, 1), (2, 2)]),
        )

    report = on_a_mesh(talk, devices, data=4, tensor=2)
    sent = {op.kind: 0 for op in report.ops}
    for op in report.ops:
        sent[op.kind] += op.bytes_sent
    assert sent == {
        "all-reduce": 1.5 * (BYTES + 160),
        "all-gather": BYTES,
        "reduce-scatter": 0.75 * BYTES,
        "all-to-all": 0.75 * BYTES,
        "collective-permute": BYTES,
    }
    groups = {op.kind: op.groups for op in report.ops}
    assert groups["all-reduce"] == ((0, 2, 4, 6), (1, 3, 5, 7))
    assert groups["all-gather"] == ((0, 1), (2, 3), (4, 5), (6, 7))
    total = sum(sent.values())  # only the first two devices permute to anyone but themselves
    assert report.bytes_by_device == (total,) * 2 + (total - BYTES,) * 6
    assert sum(m.bytes for step in report.steps() for m in step) == sum(report.bytes_by_device)


def test_finds_what_the_compiler_inserts(devices):
    mesh = make_mesh(devices, data=4, tensor=2)
    x = jax.device_put(np.ones((4, SIZE), np.float32), NamedSharding(mesh, P("data")))
    report = traffic(jax.jit(lambda x: x.sum(0), out_shardings=NamedSharding(mesh, P())), x)
    (op,) = report.ops
    assert (op.kind, op.inserted, op.groups) == ("all-reduce", True, ((0, 2, 4, 6), (1, 3, 5, 7)))
    assert report.bytes_sent == 1.5 * BYTES
    assert "by the compiler" in str(report)


def test_nested_loops_count_as_often_as_they_run(devices):
    def loops(x):
        def outer(x, _):
            return lax.psum(lax.fori_loop(0, 5, lambda _, x: shift(x) + 1, x), "data"), None

        return lax.scan(outer, x, length=3)[0]

    report = on_a_mesh(loops, devices[:2])
    assert [(op.kind, op.count) for op in report.ops] == [
        ("collective-permute", 15),
        ("all-reduce", 3),
    ]
    assert report.bytes_sent == 18 * BYTES
    assert [step[0].bytes for step in report.steps()] == ([BYTES] * 5 + [BYTES / 2] * 2) * 3


def test_a_conditional_counts_as_its_heaviest_branch(devices):
    branches = [shift, lambda x: shift(shift(x) + 1), jnp.sin]
    report = on_a_mesh(
        lambda x: lax.fori_loop(0, 3, lambda i, x: lax.switch(i, branches, x), x), devices[:2]
    )
    assert report.bytes_sent == 3 * 2 * BYTES
    assert report.upper_bound
    assert "upper bound" in str(report)


def test_a_loop_of_unknown_length_is_never_silent(devices):
    def until_large(body):
        return lambda x: lax.while_loop(lambda x: x[0] < 9, body, x)

    with pytest.warns(UncountedTraffic, match="loop of unknown length"):
        report = on_a_mesh(until_large(lambda x: shift(x) + 1), devices[:2])
    assert report.bytes_sent == BYTES
    assert "unknown length" in str(report)
    assert "unknown length" in report._repr_html_()
    assert str(on_a_mesh(until_large(jnp.exp), devices[:2])) == "Nothing is sent."


@pytest.mark.parametrize("name", ["psum", "ring"])
def test_compression_halves_the_bytes_or_says_that_the_compiler_widened_them(devices, name):
    assert under_pmap(compressed(name, "float16"), devices[:2]).bytes_sent == BYTES / 2
    report = under_pmap(compressed(name, "bfloat16"), devices[:2])
    assert report.bytes_asked == BYTES / 2
    assert {op.asked_dtype for op in report.ops} == {"bfloat16"}
    if report.bytes_sent != BYTES / 2:  # as on a CPU
        assert report.bytes_sent == BYTES
        assert "float32 (asked: bfloat16)" in str(report)


def test_fusion_saves_steps_and_no_bytes(devices):
    def in_pieces(all_reduce):
        return under_pmap(lambda x, axis: all_reduce(jnp.split(x, 3), axis), devices[:4])

    apart, together = in_pieces(ALL_REDUCES["ring"]), in_pieces(fused("ring", BYTES))
    assert (apart.step_count, together.step_count) == (18, 6)
    assert apart.bytes_sent == together.bytes_sent


def test_a_notebook_gets_a_table_and_a_picture(devices, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda item, **_: shown.append(item))
    shell = SimpleNamespace(display_formatter=DisplayFormatter())
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    draw_reports()
    shell.display_formatter.format(under_pmap(ALL_REDUCES["ring"], devices[:3]))
    table, picture = shown
    assert table["text/plain"] == (
        "collective          devices      type     array bytes  times  bytes sent\n"
        "collective-permute  0→1 1→2 2→0  float32        1,120      4       4,480\n"
        "The busiest device sends 4,480 bytes. A call takes 4 steps."
    )
    assert "<td>4,480</td>" in table["text/html"]
    assert isinstance(picture, plots.Picture)
    assert len(picture.figure.axes[0].texts) == 4 * 3  # an arrow a message


def test_a_result_in_place_of_a_function():
    with pytest.raises(UsageError, match=r"traffic\(fn, x\)"):
        traffic(np.ones(3))
