"""Each tuned operation has the value and the derivatives of its plain form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddpkit.models import kernels, ops

PLAIN = {
    "matmul": jnp.matmul,
    "standardize": jax.nn.standardize,
    "softmax": jax.nn.softmax,
    "gelu": jax.nn.gelu,
}


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(5, 3), (3, 4)]),
        ("matmul", [(5, 4), (4, 3)]),
        *((name, [(5, 7)]) for name in ("standardize", "softmax", "gelu")),
    ],
)
def test_value_and_both_derivatives(name, shapes):
    rng = np.random.default_rng(0)
    inputs, changes = ([rng.normal(size=s).astype(np.float32) for s in shapes] for _ in range(2))

    def everything(fn):
        gradients = jax.grad(lambda xs: jnp.sin(3 * fn(*xs)).sum())(inputs)
        return jax.jvp(fn, inputs, changes), gradients

    got, want = (
        jax.jit(everything, static_argnums=0)(fn) for fn in (getattr(kernels, name), PLAIN[name])
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), got, want)


def test_cudnn_is_passed_over_where_it_does_not_compile(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not kernels.has_cudnn_attention.__wrapped__((1, 8, 2, 8), jnp.bfloat16)


def test_simulated_devices_beside_a_gpu_do_not_get_its_kernel(monkeypatch):
    q = np.random.default_rng(0).normal(size=(1, 4, 2, 8)).astype(np.float32)
    monkeypatch.setattr(kernels, "has_cudnn_attention", lambda *_: True)
    monkeypatch.setattr(kernels, "cudnn_attention", lambda q, k, v: q * np.nan)
    got = jax.jit(ops.causal_attention)(q, q, q, None)
    np.testing.assert_allclose(
        got, jax.nn.dot_product_attention(q, q, q, is_causal=True), atol=1e-5
    )
