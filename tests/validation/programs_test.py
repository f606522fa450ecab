"""The generator of programs: what it draws, and that it catches faults which are planted."""

import contextlib
import dataclasses
import io
import pathlib
import runpy
import tempfile
from unittest import mock

from absl import flags
from absl.testing import absltest, flagsaver

import jshard
from jshard.exchange import convert
from jshard.plan.graph import Need, Placement, Step
from jshard.rules.table import rule
from jshard.validation import __main__ as cli
from jshard.validation.programs import drawing, running, steps
from tests.primitives import restoring_rules

# It flattens a batch axis and a domain axis into one dim. Its last step does not matter.
FLATTENING = drawing.Program(
    seed=0,
    mesh=(2, 4),
    shape=(2, 5),
    splits=(drawing.Split(0, ("x",), (1, 1)), drawing.Split(1, ("y",), (2, 0, 3, 0))),
    steps=tuple(drawing.Step(s, 0) for s in (steps.transpose, steps.merge, steps.position)),
    grad=True,
)


def run_script(text):
    with tempfile.TemporaryDirectory() as folder:
        script = pathlib.Path(folder, "repro.py")
        script.write_text(text)
        runpy.run_path(str(script))


class DrawingTest(absltest.TestCase):
    def test_a_seed_always_gives_the_same_program(self):
        self.assertEqual(drawing.draw(7).source, drawing.draw(7).source)
        self.assertNotEqual(drawing.draw(7).source, drawing.draw(8).source)

    def test_a_few_hundred_have_every_step_mesh_and_setting(self):
        programs = list(map(drawing.draw, range(300)))
        every = {*steps.KEEPING_SIZE, *steps.CHANGING_SIZE, *steps.CALLING}
        self.assertEqual({step.write for p in programs for step in p.steps}, every)
        self.assertEqual({p.mesh for p in programs}, set(drawing.MESHES))
        for setting in ("auto", "x64", "grad", "optimised", "dtype"):
            self.assertLen({getattr(p, setting) for p in programs}, 2, setting)
        self.assertEqual({p.run for p in programs}, set(drawing.RUNS) - {"shares"})
        self.assertTrue(any(s.dynamic and len(s.axes) > 1 for p in programs for s in p.splits))


class RunningTest(absltest.TestCase):
    def test_rows_left_in_the_wrong_order_are_caught_shrunk_and_replayed(self):
        def unmoved(padded, layout, dim, new):
            return convert.on_shards(
                lambda block: convert.shifted(block, dim, [0], (), new.capacity),
                [layout],
                layout.with_partitions({dim: new}),
            )(padded)

        with mock.patch.object(convert, "repartition", unmoved):
            verdict = running.judge(FLATTENING)
            self.assertEqual(verdict.kind, running.WRONG)
            small = running.shrink(verdict)
            self.assertEqual(small.program.steps, FLATTENING.steps[:2])
            self.assertFalse(small.program.grad)
            with self.assertRaises(AssertionError):
                run_script(small.script())
        run_script(small.script())

    def test_an_exception_and_a_silent_gather(self):
        program = dataclasses.replace(FLATTENING, steps=FLATTENING.steps[1:2], grad=False)
        with restoring_rules():
            rule("reshape")(lambda op, x: 1 / 0)
            self.assertRegex(str(running.judge(program)), "raises. ZeroDivisionError")

            @rule("reshape")
            def _(op, x):
                given, made = op.graph.whole(2), op.graph.whole(1)
                step = lambda xs: Step([Need(xs[0], given)], op.bind, may_gather=True)
                return op.node([x], lambda _: Placement([given], [made], step)).results

            self.assertEqual(running.judge(program).kind, running.HIDES)

    def test_a_device_that_holds_more_than_its_share(self):
        program = dataclasses.replace(
            FLATTENING, steps=(drawing.Step(steps.transpose, 3),), run="shares"
        )
        self.assertEqual(running.judge(program).kind, running.WITHIN)
        with restoring_rules():

            @rule("transpose")
            def _(op, x):
                whole = op.graph.whole(2)
                step = lambda xs: Step([Need(xs[0], whole)], op.bind, may_gather=True)
                return op.node([x], lambda _: Placement([whole], [whole], step)).results

            verdict = running.judge(program)
            self.assertEqual(verdict.kind, running.EXCEEDS)
            self.assertRaises(AssertionError, run_script, verdict.script())

    def test_programs_run_eagerly_and_under_jax_jit(self):
        for run in ("eager", "jax.jit"):
            program = dataclasses.replace(FLATTENING, run=run)
            self.assertEqual(running.judge(program).kind, running.RIGHT)
        run_script(running.Verdict(program, running.WRONG).script())
        with self.assertRaisesRegex(ValueError, "'pmap'"):
            jshard.validation.sweep_programs(1, run="pmap")

    def test_a_whole_array_that_is_written_from_its_own_shifted_rows(self):
        # XLA's CPU compiler wrote the result of a reduction in place while it still read it.
        self.assertIn("x.at[1:].set(x[:-1] + 1)", drawing.draw(1121).source)
        self.assertEqual(running.judge(drawing.draw(1121)).kind, running.RIGHT)

    def test_the_command(self):
        def main(*arguments):
            out = io.StringIO()
            with flagsaver.flagsaver(), contextlib.redirect_stdout(out):
                return cli.main(flags.FLAGS(["validation", *arguments])), out.getvalue()

        self.assertEqual(
            main("--programs=2", "--seed=31", "--run=jshard.jit"), (0, "# 2 programs: 2 right\n")
        )
        with restoring_rules():
            rule("reshape")(lambda op, x: 1 / 0)
            status, out = main("--programs=1", "--seed=31", "--run=jshard.jit")
        self.assertEqual(status, 1)
        self.assertIn("def program(x):", out)
