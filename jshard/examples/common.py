"""What the examples share: their devices, the progress bar, the one-device check and the figure."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

try:
    from matplotlib.figure import Figure
    from tqdm import tqdm
except ModuleNotFoundError as error:
    error.add_note("The examples need more packages. Install jshard with its `examples` extra.")
    raise


def choose_devices(simulated: int = 8) -> list[jax.Device]:
    """The accelerators present, else simulated CPU devices. Call it before JAX computes anything.

    A count that the user gave in ``JAX_NUM_CPU_DEVICES`` stands.
    """
    if jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", simulated)
    return jax.devices()


def describe(devices: Sequence[jax.Device]) -> str:
    """Such as "8 simulated CPU devices" or "4 x TPU v5 lite"."""
    if devices[0].platform == "cpu":
        return f"{len(devices)} simulated CPU device{'s' * (len(devices) > 1)}"
    return f"{len(devices)} x {devices[0].device_kind}"


def on_one_device(tree: Any) -> Any:
    """A copy of ``tree``, nnx modules included, with every array whole on the first device."""

    def whole(x: Any) -> jax.Array:
        return jax.device_put(np.asarray(x), jax.local_devices()[0])

    return jax.tree.map(whole, tree)


def train(step: Callable[[int], Any], steps: range) -> list[float]:
    """Calls ``step(i)`` for each of ``steps`` under a progress bar, and returns its losses."""
    losses = []
    with tqdm(steps, "Training", total=steps.stop, initial=steps.start, unit="step") as bar:
        bar.set_postfix_str("compiling")
        for i in bar:
            losses.append(float(step(i)))
            bar.set_postfix_str(f"loss {losses[-1]:.4f}", refresh=False)
    return losses


def print_difference(sharded: Sequence[float], one_device: Sequence[Any]) -> None:
    """Prints how far the first losses of the sharded run are from those on one device."""
    difference = np.abs(np.divide(sharded[: len(one_device)], one_device) - 1).max()
    print(
        f"Largest relative difference from one device, in the loss of the first "
        f"{len(one_device)} steps: {difference:.1e}"
    )


def check_output(path: str) -> None:
    """Stops the run at once if its picture could not be saved."""
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise SystemExit(f"Cannot write {path!r}. Give --output a file in a folder.")


def new_figure(width: float, height: float) -> Figure:
    """A figure of that many inches. Unlike pyplot's, it needs no display."""
    return Figure((width, height), dpi=110, layout="constrained")
