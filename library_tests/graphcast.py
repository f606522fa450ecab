"""Compares GraphCast's forecast and gradient on 8 devices with those on one.

GraphCast comes from GitHub, so CI does not run this. `docs/libraries.md` says how to install it.
Then run ``python -m library_tests.graphcast``.
"""

import dataclasses

import haiku as hk
import jax
import numpy as np
import xarray
import xarray_jax
from weathernext.utils import autoregressive, normalization, variables
from weathernext.weathernext1_graph import graphcast

import jshard
from jshard.report import hlo
from jshard.testing import compare, poison
from tests.support import normal, on, shares

TASK = dataclasses.replace(graphcast.TASK_13, pressure_levels=(500, 850))
MODEL = graphcast.ModelConfig(
    resolution=3,
    mesh_size=4,
    latent_size=64,
    gnn_msg_steps=2,
    hidden_layers=1,
    radius_query_fraction_edge_length=0.6,
)
GRID = {
    "level": np.array(TASK.pressure_levels),
    "lat": np.linspace(-90, 90, 61, dtype=np.float32),
    "lon": np.arange(0, 360, 3, dtype=np.float32),
}


def random_weather(names, hours):
    coords = GRID | {"time": np.array(hours, "timedelta64[h]").astype("timedelta64[ns]")}

    def variable(name, seed):
        dims = ("batch", "time", "lat", "lon")
        if name in variables.STATIC_VARS:
            dims = ("lat", "lon")
        elif name in variables.ALL_ATMOSPHERIC_VARS:
            dims = ("batch", "time", "level", "lat", "lon")
        elif name in variables.TIME_FORCING_VARS:
            dims = ("batch", "time", "lon") if name.startswith("day") else ("batch", "time")
        return dims, normal(*(len(coords.get(dim, [0])) for dim in dims), seed=seed + hours[-1])

    data = xarray.Dataset({name: variable(name, i) for i, name in enumerate(names)})
    return data.assign_coords({dim: coords[dim] for dim in data.dims if dim in coords})


def predictor():
    """The model in its usual wrappers, which normalize the fields and loop over the time steps."""
    ones = xarray.Dataset(dict.fromkeys(TASK.input_variables, np.float32(1)))
    model = normalization.InputsAndResiduals(graphcast.GraphCast(MODEL, TASK), ones, ones, ones)
    return autoregressive.Predictor(model, gradient_checkpointing=True)


@hk.without_apply_rng
@hk.transform
def forecast(inputs, targets, forcings):
    return predictor()(inputs, targets_template=targets, forcings=forcings)


@hk.without_apply_rng
@hk.transform
def loss(inputs, targets, forcings):
    return xarray_jax.unwrap_data(predictor().loss(inputs, targets, forcings)[0].mean())


def split_by_latitude(dataset, rows):
    arrays = jshard.shard(dataset, rows, dims="lat")
    named = {name: (dataset[name].dims, arrays[name]) for name in dataset}
    return xarray_jax.Dataset(named, coords=dataset.coords)


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    whole = (
        random_weather(TASK.input_variables, [-6, 0]),
        random_weather(TASK.target_variables, [6, 12]),
        random_weather(TASK.forcing_variables, [6, 12]),
    )
    sharded = poison([split_by_latitude(dataset, on(8, "x")) for dataset in whole])
    weights = jax.device_get(jax.jit(forecast.init)(jax.random.key(0), *whole))
    for name, fn in ("forecast", forecast.apply), ("gradient", jax.value_and_grad(loss.apply)):
        theirs = jax.jit(fn).lower(weights, *whole).compile()
        ours = jshard.jit(fn, on_gather="raise").lower(weights, *sharded).compile()
        found = ours(weights, *sharded)
        compare.assert_close(found, theirs(weights, *whole), 1e-4)
        if name == "forecast":
            sizes = xarray_jax.unwrap_data(found["2m_temperature"].transpose("lat", ...)).sizes(0)
            assert sizes == (8, 8, 8, 8, 8, 7, 7, 7), sizes
        moved = hlo.total_bytes(hlo.collectives(ours.as_text())) / 1e6
        print(f"The {name} matches, in {shares(ours, theirs)[0]:.1f} shares; {moved:.1f} MB moved.")


if __name__ == "__main__":
    main()
