"""jax-md, unmodified, and the particles example."""

import pathlib
import tempfile

import jax
import matplotlib.image
import numpy as np
from absl.testing import absltest, parameterized
from jax_md import energy, simulate, space

import jshard
from jshard.examples import particles
from tests.support import assert_close, mesh, moved, on


class JaxMdTest(parameterized.TestCase):
    @parameterized.parameters("Dense", "Sparse", "OrderedSparse")
    def test_a_neighbour_list_update_and_an_nve_step(self, kind):
        start, box = particles.lattice(2003, 2)
        displacement, shift = space.periodic(box)
        list_format = energy.partition.NeighborListFormat[kind]
        lister, total = energy.lennard_jones_neighbor_list(displacement, box, format=list_format)
        init, step = simulate.nve(total, shift, 0.004)
        # A list from elsewhere, so that the update has to build it again.
        stale = lister.allocate(start.positions[::-1])

        def advance(positions, neighbours):
            neighbours = neighbours.update(positions)
            state = init(jax.random.key(0), positions, 1.0, neighbor=neighbours)
            state = step(state, neighbor=neighbours)
            return state.position, state.momentum, neighbours.idx, neighbours.did_buffer_overflow

        def shard(x):
            if np.ndim(x) < 2:
                return x
            return jshard.shard(x, on(8, *[None] * int(np.argmax(x.shape)), "x"))

        args = jax.tree.map(shard, (start.positions, stale))
        compiled = jshard.jit(advance, on_gather="raise").lower(*args).compile()
        self.assertNotIn("all-gather", moved(compiled))
        alone = jax.jit(advance).lower(start.positions, stale).compile()
        assert_close(compiled(*args), alone(start.positions, stale), 1e-4)
        ours, theirs = (c.memory_analysis().temp_size_in_bytes for c in (compiled, alone))
        self.assertLess(8 * ours / theirs, 3)


class ParticlesTest(absltest.TestCase):
    def test_it_keeps_its_energy_and_draws(self):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder) / "particles.png"
            self.assertLess(particles.run(mesh(4), 403, 2, 100, path), 1e-3)
            self.assertGreater(matplotlib.image.imread(path).std(), 0.1)


if __name__ == "__main__":
    absltest.main()
