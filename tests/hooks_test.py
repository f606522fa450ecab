"""What jshard changes in JAX, and when. Each case needs a process of its own."""

import subprocess
import sys

from absl.testing import absltest

SETUP = """
import sys, types
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
"""

UNTOUCHED = """
def snapshot():
    owners = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == "jax"]
    owners += [c for m in owners for c in vars(m).values() if type(c) is type]
    code = lambda x: x.__code__ if type(x) is types.FunctionType else None
    items = ((o, k, v) for o in owners for k, v in list(vars(o).items()))
    return {(id(o), k): (v, code(v)) for o, k, v in items if callable(v)}

def changed():
    now = snapshot()
    return {k[1] for k, (v, code) in before.items() if now[k][0] is not v or now[k][1] is not code}

before = snapshot()
import jshard, jshard.ops
assert not changed(), changed()

x = jshard.shard(np.ones(3), rows)
hooks = changed()
assert "_pjit_call_impl_python" in hooks and "__eq__" not in hooks, hooks
jshard.jit(jnp.sum)(jshard.shard(np.ones(3), rows, jshard.Dynamic("points", 2)))
assert "__eq__" in changed()

# A program with no ShardArray keeps JAX's fast path, and its own line in errors and profiles.
double = jax.jit(lambda a: a * 2)
double(jnp.ones(3))
assert double._cache_size() == 1
eqn = jax.make_jaxpr(jnp.zeros_like)(np.ones(3)).eqns[-1]
assert "hooks.py" not in jax.extend.source_info_util.summarize(eqn.source_info)
"""

MOVED = """
import jax._src.pjit as pjit
pjit.moved = pjit.__dict__.pop("_pjit_call_impl_python")
for caller in (pjit._run_python_pjit,):
    names = [n.replace("_pjit_call_impl_python", "moved") for n in caller.__code__.co_names]
    caller.__code__ = caller.__code__.replace(co_names=tuple(names))
inner = next(c for c in pjit._pjit_call_impl.__code__.co_consts if hasattr(c, "co_names"))
names = tuple(n.replace("_pjit_call_impl_python", "moved") for n in inner.co_names)
consts = [inner.replace(co_names=names) if c is inner else c
          for c in pjit._pjit_call_impl.__code__.co_consts]
pjit._pjit_call_impl.__code__ = pjit._pjit_call_impl.__code__.replace(co_consts=tuple(consts))

import jshard
x = jshard.reshard(jshard.shard(np.arange(3.0), rows), sizes=(0, 3))
assert jshard.jit(jax.grad(lambda x: (x * x).sum()))(x).tolist() == [0, 2, 4]
assert jshard.unshard(x + 1).tolist() == [1, 2, 3]
for use in (jnp.sin, jax.jit(lambda x: x), jax.grad(jnp.sum), jax.lax.sin, jnp.zeros_like):
    try:
        use(x)
    except NotImplementedError as error:
        assert "_pjit_call_impl_python" in str(error) and "jshard.jit" in str(error), error
    else:
        raise AssertionError(use)
"""


class HooksTest(absltest.TestCase):
    def run_alone(self, program):
        command = [sys.executable, "-c", SETUP + program]
        result = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_jax_is_changed_only_on_first_use(self):
        self.run_alone(UNTOUCHED)

    def test_jshard_jit_works_where_jax_has_moved_a_hook(self):
        self.run_alone(MOVED)
