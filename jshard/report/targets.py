"""Chips that a program can be compiled for without having them."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard import compat
from jshard.array import ShardArray, dispatch
from jshard.array.packed import on_mesh

_GIB = 2**30
_MEMORY_GIB = {
    "tpu": {"v5e": 16, "v5p": 95, "v6e": 32},
    "gpu": {"a100": 80, "h100": 80, "h200": 140},
}
# Without these, libtpu asks a cloud's metadata server what machine it is on.
_NO_TPU_HOST = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
# Compute capability, cores, KiB of shared memory a core, MiB of L2, and GB/s from memory.
_GPUS = {
    "a100": (8, 108, 164, 40, 2039),
    "h100": (9, 132, 228, 50, 3352),
    "h200": (9, 132, 228, 50, 4800),
}


class Target(NamedTuple):
    """Devices that can only be compiled for, each with ``memory`` bytes."""

    devices: Sequence[Any]
    memory: int


def find_target(name: str) -> Target:
    """The chips that a name such as "tpu:v5e:16x16" or "gpu:h100:8" stands for."""
    found = re.fullmatch(r"(\w+):(\w+):([1-9]\d*(?:x[1-9]\d*){0,2})", str(name).lower())
    if not found or found[2] not in _MEMORY_GIB.get(found[1], ()):
        chips = ", ".join(f"{p}:{chip}" for p, chips in _MEMORY_GIB.items() for chip in chips)
        raise ValueError(
            f"Unknown target {name!r}. Give a chip and a topology, as in 'tpu:v5e:16x16' or "
            f"'gpu:h100:8'. The chips are {chips}."
        )
    platform, chip, topology = found.groups()
    memory = _MEMORY_GIB[platform][chip] * _GIB
    devices = _tpus(chip, topology) if platform == "tpu" else _gpus(chip, topology, memory)
    return Target(devices, memory)


def _tpus(chip: str, topology: str) -> Sequence[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise ModuleNotFoundError(
            "Compiling for a TPU needs its compiler, libtpu, and no chip. Install it with "
            f'`pip install "jax[tpu]=={jax.__version__}"`.',
            name="libtpu",
        )
    # JAX sets this variable where it finds no chip. Real chips must start with their own settings.
    if "TPU_SKIP_MDS_QUERY" in os.environ or jax.default_backend() != "tpu":
        for variable, value in _NO_TPU_HOST.items():
            os.environ.setdefault(variable, value)
    # Older compilers take every host to have four chips.
    host = {"chips_per_host_bounds": (1, 1, 1)} if topology == "1x1" else {}
    try:
        return topologies.get_topology_desc(f"{chip}:{topology}", "tpu", **host).devices
    except jax.errors.JaxRuntimeError as error:
        if compat.tpu_compiler_is_taken(error):
            raise RuntimeError(
                "libtpu serves one process of a machine at a time, and another seems to have it. "
                f"Try again when that has ended. It said: {error}"
            ) from error
        raise ValueError(
            f"The TPU compiler cannot describe {topology} chips of kind {chip}. Use a slice that "
            f"exists, such as 'tpu:v5e:2x4' or 'tpu:v5p:2x2x2'. It said: {error}"
        ) from error


def _gpus(chip: str, topology: str, memory: int) -> Sequence[Any]:
    if not any(importlib.util.find_spec(f"jax_cuda{v}_plugin") for v in (12, 13)):
        raise ModuleNotFoundError(
            "Compiling for a GPU needs JAX's CUDA plugin and assembler, and no GPU. Install them "
            'with `pip install "jax[cuda12-local]" nvidia-cuda-nvcc-cu12`.',
            name="jax_cuda12_plugin",
        )
    capability, cores, shared_kib, l2_mib, bandwidth = _GPUS[chip]
    config = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {chip.upper()}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {capability} }}
          core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.7
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_core: {shared_kib * 1024} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(shared_kib - 1) * 1024}
          l2_cache_size: {l2_mib * 2**20} memory_bandwidth: {bandwidth * 10**9}
          device_memory_size: {memory}
        }}"""
    # XLA wants slices, hosts a slice and GPUs a host.
    full = "x".join(["1", "1", *topology.split("x")][-3:])
    found = topologies.get_topology_desc(platform="cuda", topology=full, target_config=config)
    return found.devices


def mesh_of(tree: Any) -> Mesh | AbstractMesh | None:
    """The mesh of the first sharded array in ``tree``, or else that of ``jax.set_mesh``."""
    leaves = sorted(jax.tree.leaves(tree), key=dispatch.is_sharded, reverse=True)
    shardings = (getattr(x, "sharding", None) for x in leaves)
    meshes = [s.mesh for s in shardings if isinstance(s, NamedSharding)]
    return next((m for m in (*meshes, jax.sharding.get_mesh()) if not m.empty), None)


def same_mesh_on(mesh: Mesh | AbstractMesh, devices: Sequence[Any]) -> Mesh:
    """A mesh with the same axes, over as many other devices."""
    try:
        return jax.make_mesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, devices=devices)
    except (NotImplementedError, ValueError):
        # JAX declines a shape that does not follow the chips' torus, which changes no byte count.
        return Mesh(np.reshape(devices, mesh.axis_sizes), mesh.axis_names, mesh.axis_types)


def abstract_on(mesh: Mesh, tree: Any) -> Any:
    """``tree`` with each array abstract, and split over ``mesh`` as it was over its own."""

    def moved(x: Any) -> Any:
        if isinstance(x, ShardArray):
            packed = on_mesh(jax.tree.map(moved, x._packed), mesh)
            return ShardArray(packed.padded, packed.layout, x._sizes, packed.route)
        if not isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
            return x
        spec = getattr(getattr(x, "sharding", None), "spec", PartitionSpec())
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        weak, sharding = getattr(x, "weak_type", False), NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding, weak_type=weak)

    return jax.tree.map(moved, tree)
