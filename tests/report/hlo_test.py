import jax
import jax.numpy as jnp
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from jshard.report import hlo
from tests.support import mesh, normal


def module(*entry, computations=""):
    return f"HloModule m\n\n{computations}\nENTRY %main () -> f32[] {{\n" + body(*entry)


def body(*lines):
    return "".join(f"  {line}\n" for line in lines) + "}\n"


def summary(text):
    return [(c.kind, c.nbytes, c.runs, c.exact) for c in hlo.collectives(text)]


X = "%x = f32[4,8]{1,0:T(8,128)S(1)} parameter(0)"


class HloTest(absltest.TestCase):
    def test_counts_loops_and_the_larger_branch_of_a_compiled_program(self):
        ring = [(i, (i + 1) % 4) for i in range(4)]

        def program(x, n):
            def outer(x, _):
                inner = lambda _, x: jnp.sin(lax.ppermute(x, "x", ring))
                return lax.fori_loop(2, 5, inner, x), None

            x = lax.scan(outer, x, length=5)[0]
            step = lambda s: (s[0] + 1, s[1] + lax.psum(s[1][:1], "x"))
            x = lax.while_loop(lambda s: s[0] < n, step, (0, x))[1]
            sums = [lambda x, k=k: x + lax.psum(x[:k], "x").sum() for k in (2, 3)]
            x = lax.cond(n > 2, *sums, x)
            return lax.all_gather(lax.all_to_all(x, "x", 1, 0, tiled=True), "x")

        specs = {"in_specs": (P("x"), P()), "out_specs": P("x"), "check_vma": False}
        fn = jax.jit(jax.shard_map(program, mesh=mesh(4, auto=True), **specs))
        text = fn.lower(normal(16, 8), 3).compile().as_text()
        expected = [
            ("collective-permute", 128, 15, True),
            ("all-reduce", 32, 1, False),
            ("all-reduce", 64, 0, True),
            ("all-reduce", 96, 1, True),
            ("all-to-all", 128, 1, True),
            ("all-gather", 512, 1, True),
        ]
        self.assertCountEqual(summary(text), expected)
        self.assertEqual(hlo.total_bytes(hlo.collectives(text)), 128 * 15 + 32 + 96 + 128 + 512)

    def test_counts_the_result_of_an_async_pair_once(self):
        text = module(
            X,
            "%a = (f32[4,8], f32[32,8], u32[]{:S(2)}) all-gather-start(%x), dimensions={0}",
            "%b = f32[32,8]{1,0:T(8,128)} all-gather-done(%a)",
            "%c = ((f32[4,8]), f32[1,8]) async-start(%x), calls=%wrapped",
            "ROOT %d = f32[1,8] async-done(%c), calls=%wrapped",
            computations="%wrapped (x: f32[4,8]) -> f32[1,8] {\n"
            + body(X, "ROOT %r = f32[1,8] reduce-scatter(%x), to_apply=%add"),
        )
        self.assertEqual(
            summary(text), [("all-gather", 1024, 1, True), ("reduce-scatter", 32, 1, True)]
        )

    def test_counts_a_collective_that_the_tpu_spreads_over_fusions_once(self):
        gather = '%g = bf16[32,8] all-gather(%x), frontend_attributes={chain_id="0"}'
        call = 'ROOT %c = bf16[32,8] custom-call(%g), custom_call_target="AsyncCollective{}"'
        fusions = {
            "start": body(X, gather, call.format("Start")),
            "middle": body(X, gather, "ROOT %t = (bf16[32,8]) tuple(%g)"),
            "done": body(X, gather, call.format("Done")),
            "all-reduce-scatter.1": body(X, "ROOT %r = f32[256,8] all-reduce(%x)"),
        }
        text = module(
            X,
            *(f"%f{i} = bf16[32,8] fusion(%x), calls=%{name}" for i, name in enumerate(fusions)),
            computations="".join(f"%{name} () -> () {{\n{b}" for name, b in fusions.items()),
        )
        self.assertEqual(
            summary(text), [("all-gather", 512, 1, True), ("reduce-scatter", 512, 1, True)]
        )

    def test_works_out_a_trip_count_that_is_not_noted(self):
        state = "%s = (s32[], s32[], f32[4,8]) parameter(0)"
        reads = [f"%s{i} = s32[] get-tuple-element(%s), index={i}" for i in range(3)]
        loop = "%test () -> pred[] {\n"
        loop += body(state, *reads, "ROOT %lt = pred[] compare(%s0, %s1), direction=LT")
        loop += "%step () -> () {\n" + body(
            state,
            *reads,
            "%two = s32[] constant(2)",
            "%next = s32[] add(%s0, %two)",
            "%sum = f32[4,8] all-reduce(%s2)",
            "ROOT %t = (s32[], s32[], f32[4,8]) tuple(%next, %s1, %sum)",
        )
        for stop, expected in (("constant(10)", (4, True)), ("parameter(1)", (1, False))):
            text = module(
                X,
                "%three = s32[]{:T(128)} constant(3)",
                "%start = s32[] copy(%three)",
                f"%stop = s32[] {stop}",
                "%t = (s32[], s32[], f32[4,8]) tuple(%start, %stop, %x)",
                "ROOT %w = (s32[], s32[], f32[4,8]) while(%t), condition=%test, body=%step",
                computations=loop,
            )
            self.assertEqual(summary(text), [("all-reduce", 128, *expected)])

    def test_splits_a_combined_collective_and_knows_every_width(self):
        text = module(
            X,
            "%r = (pred[3], s4[5], f8e4m3fn[2], c64[], /*index=4*/bf16[2,2]) all-reduce(%x), "
            'metadata={op_name="first"}',
            'ROOT %y = c64[] get-tuple-element(%r), index=3, metadata={op_name="fourth"}',
        )
        found = hlo.collectives(text)
        self.assertEqual([c.nbytes for c in found], [3, 3, 2, 8, 8])
        self.assertEqual([c.scope for c in found[2:4]], ["first", "fourth"])

    def test_refuses_text_that_is_not_compiled(self):
        with self.assertRaisesRegex(ValueError, "compiled program"):
            hlo.collectives(jax.jit(jnp.sin).lower(1.0).as_text())
