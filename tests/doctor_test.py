"""The doctor's verdicts and advice. `library_tests/doctor_test.py` runs the whole command."""

import contextlib
import io
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jshard.doctor import cases, checks, report
from jshard.doctor.checks import Check, Verdict
from jshard.doctor.isolation import WorkerError


class DoctorTest(parameterized.TestCase):
    @parameterized.parameters(
        (jnp.sin, "ok", ""),
        (lambda x: jnp.sin(x) + 0.01, "WRONG", "the result"),
        (lambda x: jax.lax.stop_gradient(jnp.sin(x) - x) + x, "WRONG", "gradient 1 of 1"),
        (lambda x: jnp.sin(x) + jnp.sqrt(0 * x), "WRONG", "gradient 1 of 1"),
    )
    def test_verdict(self, kernel, status, detail):
        case = cases.Trial(kernel, jnp.sin, [np.arange(11, dtype=np.float32)], lopsided=True)
        with mock.patch.dict(cases.CASES, sine=lambda large: case):
            outcome = checks.run(Check("sine", "xla", "float32"))
        self.assertEqual(outcome.status, status)
        self.assertIn(detail, outcome.detail)

    def test_a_gradient_that_is_rightly_zero(self):
        case = cases.Trial(jnp.floor, jnp.floor, [np.arange(11, dtype=np.float32)])
        with mock.patch.dict(cases.CASES, floor=lambda large: case):
            self.assertEqual(checks.run(Check("floor", "xla", "float32")).status, "ok")

    def test_every_reference_traces(self):
        for make in cases.CASES.values():
            case = make(False)
            jax.eval_shape(case.reference, *case.operands)

    def test_goes_on_after_a_failure_and_advises_only_what_always_passed(self):
        def call(fn, *args):
            if fn is not checks.run:
                return fn(*args)
            if args[0][:2] == ("attention", "tokamax"):
                raise WorkerError("an illegal address")
            seconds = {"xla": 6.0, "cudnn": 2.0, "tokamax": 1.0}[args[0].implementation]
            return Verdict("ok", "", 1e-3, seconds)

        with (
            mock.patch.object(jax, "default_backend", lambda: "gpu"),
            contextlib.redirect_stdout(io.StringIO()) as text,
        ):
            self.assertFalse(report.examine(call, ["attention", "na2d"], None))
        self.assertIn('attention: use `implementation="cudnn"`, 3.0x', text.getvalue())
        self.assertIn('na2d: use `implementation="tokamax"`, 6.0x', text.getvalue())
        self.assertIn("attention (tokamax):\n\n    an illegal address", text.getvalue())
