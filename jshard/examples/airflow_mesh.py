"""The airflow example's data: a graded triangular mesh round a wing, and its potential flow."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import Delaunay, KDTree

# The wing is the image of this circle under Joukowski's map, z + 1 / z.
CENTER, RADIUS = -0.25 + 0.25j, 1.65
WIND = np.array([np.cos(0.3), np.sin(0.3)])
_FAR = 8  # The outer boundary, in radii.


class TriangleMesh(NamedTuple):
    """``positions`` is ``[nodes, 2]``, ``triangles`` ``[triangles, 3]``, the rest ``[nodes]``."""

    positions: np.ndarray
    triangles: np.ndarray
    on_wall: np.ndarray
    on_far_boundary: np.ndarray

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Senders and receivers: each side of a triangle, once in each direction."""
        sides = np.stack([self.triangles, np.roll(self.triangles, 1, 1)], -1).reshape(-1, 2)
        senders, receivers = np.unique(np.concatenate([sides, sides[:, ::-1]]), axis=0).T
        return senders, receivers


def make_mesh(wall_nodes: int) -> TriangleMesh:
    """A mesh whose triangles grow with the distance from the wing. Node ids are shuffled."""
    rng = np.random.default_rng(wall_nodes)
    step = 2 * np.pi / wall_nodes
    rings = int(np.ceil(np.log(_FAR) / (step * np.sqrt(0.75)))) + 1
    ring, spoke = np.divmod(rng.permutation(rings * wall_nodes), wall_nodes)
    on_wall, on_far_boundary = ring == 0, ring == rings - 1
    jitter = rng.uniform(-0.2, 0.2, (2, len(ring))) * ~(on_wall | on_far_boundary)
    radii = RADIUS * _FAR ** ((ring + jitter[0]) / (rings - 1))
    circle = CENTER + radii * np.exp(1j * step * (spoke + ring / 2 + jitter[1]))
    # The map keeps angles, so triangles that are good round the circle are good round the wing.
    triangles = Delaunay(np.stack([circle.real, circle.imag], 1)).simplices
    triangles = triangles[~on_wall[triangles].all(1)]
    return TriangleMesh(_joukowski(circle), triangles, on_wall, on_far_boundary)


def _joukowski(z: np.ndarray) -> np.ndarray:
    return np.stack([(z + 1 / z).real, (z + 1 / z).imag], 1)


def from_wall(positions: np.ndarray) -> np.ndarray:
    """The vector to each position from just under the wall, so that none has length zero."""
    outline = _joukowski(CENTER + 0.98 * RADIUS * np.exp(1j * np.linspace(0, 2 * np.pi, 10_000)))
    return positions - outline[KDTree(outline).query(positions)[1]]


def solve_flow(mesh: TriangleMesh) -> np.ndarray:
    """The velocity at each node, ``[nodes, 2]``.

    Linear finite elements solve Laplace's equation for the potential, which is the wind's own on
    the far boundary. No air crosses the wall: that is the elements' natural boundary condition.
    """
    triangles, nodes = mesh.triangles, len(mesh.positions)
    corners = np.concatenate([mesh.positions[triangles], np.ones((len(triangles), 3, 1))], -1)
    areas = abs(np.linalg.det(corners))[:, None, None] / 2
    slopes = np.linalg.inv(corners)[:, :2]  # Of each corner's hat function.
    pairs = np.repeat(triangles, 3, 1).ravel(), np.tile(triangles, 3).ravel()
    stiffness = sparse.csr_array(((areas * slopes.mT @ slopes).ravel(), pairs))

    free = ~mesh.on_far_boundary
    potential = mesh.positions @ WIND * ~free
    potential[free] = spsolve(stiffness[free][:, free], -(stiffness @ potential)[free])

    flow, weights = np.zeros((nodes, 2)), np.zeros((nodes, 1))
    np.add.at(flow, triangles, areas * potential[triangles][:, None] @ slopes.mT)
    np.add.at(weights, triangles, areas)
    return flow / weights
