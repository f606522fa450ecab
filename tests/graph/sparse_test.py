"""Products of ``jax.experimental.sparse`` matrices with sharded entries and vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from absl.testing import parameterized
from jax import lax
from jax.experimental import sparse

import jshard
from jshard.graph import shard_matrix
from tests.support import assert_close, check, moved, normal, on, poison, split, traffic

X = normal(17)
WIDE = normal(11, 17) * (normal(11, 17, seed=1) > 0.7)
SQUARE = normal(17, 17) * (normal(17, 17, seed=1) > 0.7)


def laplacian(side):
    line = scipy.sparse.diags([-1, 2.1, -1], [-1, 0, 1], (side, side), dtype=np.float32)
    return scipy.sparse.kronsum(line, line, "csr")


def products(a, x):
    """``a @ x``, and the gradients of a loss for the entries and for ``x``."""

    def loss(data, x):
        leaves, structure = jax.tree.flatten(a)
        b = jax.tree.unflatten(structure, [data, *leaves[1:]])
        return jnp.sin(b @ x).sum() + jnp.sin(b @ jnp.stack([x, x * x], 1)).sum()

    return a @ x, jax.grad(loss, (0, 1))(a.data, x)


class ShardMatrixTest(parameterized.TestCase):
    @parameterized.parameters((sparse.BCOO, False), (sparse.BCSR, True))
    def test_values_and_gradients_with_unused_entries(self, kind, auto):
        def fn(a, x):
            return products(a, x), (a @ x) @ a if kind is sparse.BCOO else ()

        a = kind.fromdense(WIDE, nse=np.count_nonzero(WIDE) + 3)
        x, y = split(X, auto=auto), split(normal(11), (1, 6, 0, 4), auto=auto)
        sharded = poison(shard_matrix(a, x, y))
        self.assertIsInstance(sharded, kind)
        found = jshard.jit(fn, on_gather="raise")(sharded, x)
        assert_close(found, jax.jit(fn)(a, X))
        self.assertEqual(found[0][0].sizes(0), (1, 6, 0, 4))

    def test_entries_in_any_order_and_the_methods_of_a_bcoo(self):
        def fn(a, x):
            gradient = sparse.grad(lambda a: (a @ x).sum())(a)
            return (2 * a.T) @ x, a.todense(), gradient @ x

        a, x = scipy.sparse.csc_matrix(SQUARE), split(X)
        found = jshard.jit(fn, on_gather="raise")(shard_matrix(a, x), x)
        assert_close(found, jax.jit(fn)(sparse.BCOO.fromdense(SQUARE), X))

    @parameterized.parameters("coo", "csr")
    def test_only_ghost_rows_move(self, form):
        side, x = 61, jshard.shard(normal(61 * 61), on(8, "x"))
        a, ghosts = shard_matrix(laplacian(side).asformat(form), x), 2 * side * 4
        self.assertEqual(traffic(lambda a, x: a @ x, a, x), {"collective-permute": ghosts})
        batch = lambda a, x: jax.vmap(lambda scale: a @ (scale * x))(jnp.arange(3.0))
        self.assertEqual(traffic(batch, a, x), {"collective-permute": 3 * ghosts})
        # The product and its transpose, for a vector and for two; the entries' gradient is local.
        self.assertLessEqual(sum(traffic(products, a, x).values()), 10 * ghosts)

    def test_conjugate_gradients(self):
        def solve(a, b):
            return jax.scipy.sparse.linalg.cg(lambda x: a @ x, b, tol=1e-6)[0]

        a, b = laplacian(31), jshard.shard(normal(31 * 31), on(8, "x"))
        sharded = shard_matrix(a, b)
        compiled = jshard.jit(solve, on_gather="raise").lower(sharded, b).compile()
        assert_close(a @ np.asarray(compiled(sharded, b)), b, 1e-4)
        # One product before the loop and one in it, besides dot products.
        self.assertEqual(moved(compiled).pop("collective-permute"), 2 * (2 * 31 * 4))
        self.assertLess(sum(moved(compiled).values()), 2 * (2 * 31 * 4) + 64)

    def test_bad_arguments(self):
        a, x = sparse.BCOO.fromdense(WIDE), split(X)
        points = jshard.shard(X, on(4, "x"), jshard.Dynamic("points", 8))
        for arguments, message in [
            ((WIDE, x), "got a ndarray"),
            ((a, X), "`x` to be a ShardArray"),
            ((a, x), "`y` to have 11 rows, got 17"),
            ((a, points), "static shape"),
            ((sparse.BCOO.fromdense(WIDE, n_batch=1), x), "no batch dim"),
        ]:
            with self.assertRaisesRegex((TypeError, ValueError), message):
                shard_matrix(*arguments)


class OwnArraysTest(parameterized.TestCase):
    @parameterized.parameters(sparse.BCOO, sparse.BCSR)
    def test_arrays_that_are_split_anyhow(self, kind):
        a = jax.tree.map(lambda x: poison(jshard.shard(x, on(4, "x"))), kind.fromdense(SQUARE))
        check(products, a, split(X), grad=False)

    def test_a_constant_matrix_in_a_loop_that_starts_from_zeros(self):
        a = sparse.BCOO.fromdense(SQUARE)
        check(lambda b: lax.fori_loop(0, 3, lambda _, x: b - a @ x, jnp.zeros(17)), split(X))

    def test_one_route_for_rows_and_columns(self):
        a, x = sparse.BCOO.from_scipy_sparse(laplacian(61)), normal(61 * 61)
        rows = jshard.shard(x, on(8, "x"))
        sizes = np.diff(laplacian(61).indptr[np.cumsum((0, *rows.sizes(0)))])
        sharded = jax.tree.map(lambda x: jshard.shard(x, on(8, "x"), sizes), a)
        sharded.indices = jshard.route(sharded.indices, into=rows)
        fn = lambda a, x: a.T @ (a @ x)
        check(fn, sharded, rows, grad=False)
        self.assertLessEqual(sum(traffic(fn, sharded, rows).values()), 4 * (2 * 61 * 4))

    def test_run_time_sizes(self):
        def fn(values, rows, columns, x):
            shape = (x.shape[0], x.shape[0])
            return products(sparse.BCOO((values, jnp.stack([rows, columns], 1)), shape=shape), x)

        step = jshard.jit(fn, on_gather="raise")
        for side in (3, 4):
            a, x = laplacian(side).tocoo(), normal(side * side)
            nodes = jshard.shard(x, on(4, "x"), jshard.Dynamic("nodes", 4))
            values, *ends = (
                jshard.shard(y, on(4, "x"), jshard.Dynamic("entries", 32))
                for y in (a.data, a.row, a.col)
            )
            ends = [jshard.route(i, nodes, ghost_capacity=4) for i in ends]
            assert_close(step(values, *ends, nodes), jax.jit(fn)(a.data, a.row, a.col, x))
