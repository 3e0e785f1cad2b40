import numpy as np
import optax


def sorted_names(published, part, layers):
    return np.stack([published[name] for name in sorted(published) if name.endswith(part)])


def end_to_end(published, part, layers):
    return np.concatenate([published[f"h.{i}.{part}"] for i in range(layers)])


def backwards(qkv, heads):
    return qkv.reshape(*qkv.shape[:-1], heads, 3, -1).swapaxes(-3, -2).reshape(qkv.shape)


def zero_tables():
    tables = ("tokens", "positions")
    return optax.masked(optax.set_to_zero(), lambda params: {k: k in tables for k in params})


WRONG = {
    "17.1": [(sorted_names, "alphabetical"), (end_to_end, "new axis")],
    "17.2": [(lambda qkv, heads: qkv, "No column has moved"), (backwards, "the way back")],
    "17.3": [
        (lambda optimizer: optax.chain(zero_tables(), optimizer), "weight decay"),
        (lambda optimizer: optax.chain(optimizer, zero_tables()), "still keeps state"),
    ],
}
