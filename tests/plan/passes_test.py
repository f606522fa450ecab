"""The planner's passes, each alone. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax

from jshard.layout import Layout, Partition
from jshard.plan import outputs
from jshard.plan.choose import choose
from jshard.plan.describe import Graph
from jshard.plan.graph import Value, live_nodes
from jshard.plan.plan import Plan
from jshard.plan.policies import Policies
from jshard.plan.propagate import Propagation
from jshard.plan.rebalance import rebalance
from jshard.plan.traffic import traffic
from jshard.rules import apply_rule
from jshard.source import Site

MESH = jax.sharding.AbstractMesh((4,), ("x",))
ROWS = Partition("x", (500, 0, 900, 300))


def described(fn, columns=8):
    """The graph of ``fn(x)`` for an ``x`` that is split like `ROWS`, and its results."""
    graph, site = Graph(MESH, Policies(), apply_rule), Site("test")
    aval = jax.core.ShapedArray((ROWS.length, columns), np.float32)
    x = Value(aval, Layout(MESH, [ROWS, None]), site, label="x")
    graph.lengths.declare_input(x)
    return graph, graph.describe(jax.make_jaxpr(fn)(aval), [x], site)


def propagated(fn):
    graph, results = described(fn)
    plan = Plan(live_nodes(y.node for y in results))
    propagation = Propagation(plan, graph.lengths)
    propagation.run()
    return plan, propagation, results


def chosen(fn):
    graph, results = described(fn)
    return choose(graph, [outputs.leave(graph, y, None, True) for y in results]), results


def sizes(layout):
    return [p and p.sizes for p in layout.partitions]


def ramp(*shape):
    return jnp.sin(lax.broadcasted_iota(np.float32, shape, 0))


class PropagateTest(absltest.TestCase):
    def test_a_partition_goes_back_to_the_source_and_on_to_other_users(self):
        def fn(x):
            weights = ramp(*x.shape)
            return x * weights, weights.sum()

        plan, _, (_, total) = propagated(fn)
        iota, *_ = plan.nodes
        self.assertEqual(sizes(plan.layout(iota.results[0])), [ROWS.sizes, None])
        self.assertEqual(plan.placement(total.node).reduced, ("x",))
        # The graph is left as it was.
        self.assertEqual((iota.results[0].forward.axes, total.node.forward.reduced), ((), ()))

    def test_a_value_that_is_needed_whole_is_not_split(self):
        def fn(x):
            square = ramp(len(x), len(x))
            return x * square[:, :8], jnp.linalg.cholesky(square, symmetrize_input=False)

        plan, _, _ = propagated(fn)
        (square,) = next(node for node in plan.nodes if node.site.op == "sin").results
        self.assertEqual(plan.layout(square).axes, ())
        self.assertEqual(plan.needed_whole[square][0].op, "cholesky")

    def test_an_attempt_that_costs_more_is_taken_back(self):
        plan, propagation, (total,) = propagated(lambda x: [ramp(*x.shape).sum(0)])
        (source,), before = plan.nodes[0].results, str(plan)
        propagation.attempt({source: {0: ROWS}}, lambda nodes: traffic(plan, nodes))
        self.assertEqual(str(plan), before)
        propagation.attempt({source: {0: ROWS}}, lambda nodes: -traffic(plan, nodes))
        self.assertEqual(traffic(plan, plan.nodes), total.size)


class ChooseTest(absltest.TestCase):
    def test_a_large_value_that_meets_nothing_is_split_by_its_length(self):
        def fn(x):
            return [ramp(len(x), 64).sum(), ramp(len(x), 2).sum(), ramp(len(x) - 1, 64).sum()]

        plan, totals = chosen(fn)
        self.assertEqual([plan.placement(y.node).reduced for y in totals], [("x",), (), ()])

    def test_not_if_a_loop_would_then_move_more_than_that_saves(self):
        def fn(x, turns):
            field = ramp(len(x), 64)
            return [lax.fori_loop(0, turns, lambda i, s: s + (field * i).sum(0), jnp.zeros(64))]

        for turns, expected in (2, 2 * 64), (5000, 0):
            plan, _ = chosen(lambda x, turns=turns: fn(x, turns))
            self.assertEqual(traffic(plan, plan.nodes), expected)

    def test_a_slice_is_balanced_only_for_much_work(self):
        for columns, expected in (8, (400, 0, 0, 0)), (512, (100,) * 4):
            graph, (y,) = described(lambda x, n=columns: [x[:400] @ jnp.ones((8, n))])
            rebalance(live_nodes([y.node]), [y], graph.lengths.declared)
            self.assertEqual(sizes(y.forward), [expected, None])

    def test_a_slice_takes_its_rows_to_where_they_are_needed(self):
        plan, _ = chosen(lambda x: [(2 * x[1:] - x[:-1]).sum()])
        self.assertEqual(traffic(plan, plan.nodes[:-2]), 0)
        made = {plan.layout(node.results[0]).declared() for node in plan.nodes[:4]}
        self.assertEqual(list(map(sizes, made)), [[(500, 0, 900, 299), None]])

    def test_a_plan_prints(self):
        plan, _ = chosen(lambda x: [((y := x[1:]) - x[:-1]).sum(), y.max(1)])
        later, earlier = (
            "[1699 over x (499, 0, 900, 300), 8]",
            "[1699 over x (500, 0, 900, 299), 8]",
        )
        self.assertEqual(
            str(plan).splitlines()[:4],
            [
                f"v1: float32{later} = slice x",
                f"v2: float32{earlier} = slice x",
                f"v3: float32{earlier} = sub v1 as {earlier}, v2",
                "v4: float32[] = reduce_sum v3",
            ],
        )


if __name__ == "__main__":
    absltest.main()
