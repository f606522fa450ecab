"""Neighborhood attention against outputs and gradients recorded from NATTEN."""

import json
import os
import pathlib

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jshard
from tests import support
from tests.ops.neighborhood_reference import dense

BESIDE_CHECKOUT = pathlib.Path(__file__).resolve().parents[3] / "shared" / "natten"
FOLDER = pathlib.Path(os.environ.get("JSHARD_NATTEN_DIR", BESIDE_CHECKOUT))
OPERANDS = {
    "q": "query",
    "k": "key",
    "v": "value",
    "additional_keys": "additional_keys",
    "additional_values": "additional_values",
}
BY_RANK = {1: jshard.ops.na1d, 2: jshard.ops.na2d, 3: jshard.ops.na3d}


def one_device(x):
    return x


def on_line(x):
    """An empty shard, a one-row shard and a large one, along the first spatial dim."""
    return support.split(x, (2, 0, x.shape[1] - 3, 1), dim=1)


def on_grid(x):
    """The first and last spatial dims on one mesh axis each, or the only one on both."""
    first, last = x.shape[1], x.shape[-3]
    if x.ndim == 4:
        sharding = support.on((2, 2), None, ("y", "x"), auto=True)
        return support.poison(jshard.shard(x, sharding, (0, 1, 11, first - 12)))
    sharding = support.on((2, 2), None, "x", *[None] * (x.ndim - 5), "y", auto=True)
    sizes = {1: (first - 2, 2), x.ndim - 3: (1, last - 1)}
    return support.poison(jshard.shard(x, sharding, sizes))


class NattenTest(parameterized.TestCase):
    def cases(self):
        if not (FOLDER / "reference.json").exists():
            self.skipTest(f"No NATTEN reference data in {FOLDER}. Set JSHARD_NATTEN_DIR.")
        cases = json.loads((FOLDER / "reference.json").read_text())
        self.assertLen(cases, 24)
        with np.load(FOLDER / "reference.npz") as data:
            for name, options in cases.items():
                keys = [key for key in data if key.startswith(f"{name}/")]
                yield name, options, {key.split("/")[1]: data[key] for key in keys}

    @parameterized.product(rank=[1, 2, 3], place=[one_device, on_line, on_grid])
    @pytest.mark.slow
    def test_outputs_and_gradients(self, rank, place):
        options, given, expected = {}, {}, {}
        for name, arguments, arrays in self.cases():
            if name.startswith(f"{rank}d"):
                present = {key: full for key, full in OPERANDS.items() if key in arrays}
                operands = {
                    full: place(arrays[key]) if key in "qkv" else arrays[key]
                    for key, full in present.items()
                }
                options[name], given[name] = arguments, (operands, place(arrays["dout"]))
                grads = {full: arrays[f"d{key}"] for key, full in present.items()}
                expected[name] = arrays["out"], grads

        def run(name, operands, d_out):
            out, pull_back = jax.vjp(lambda x: BY_RANK[rank](**x, **options[name]), operands)
            return out, pull_back(d_out)[0]

        def run_all(given):
            return {name: run(name, *case) for name, case in given.items()}

        compiled = jshard.jit(run_all, on_gather="raise").lower(given).compile()
        self.assertNotIn("all-gather", support.moved(compiled))
        support.assert_close(compiled(given), expected)

    def test_the_dense_reference_of_the_other_tests_agrees(self):
        cases = {name: case for name, *case in self.cases()}

        def outputs(arrays):
            return {
                name: dense(**{OPERANDS[k]: x[k] for k in OPERANDS if k in x}, **cases[name][0])
                for name, x in arrays.items()
            }

        arrays = {name: x for name, (_, x) in cases.items()}
        actual = jax.jit(outputs)(arrays)
        support.assert_close(actual, {name: x["out"] for name, x in arrays.items()})
