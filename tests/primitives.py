"""Primitives for tests of rules that jshard does not ship."""

import contextlib
import functools
import itertools
from unittest import mock

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from jshard.rules import RULES
from jshard.rules.custom import CLAIMS

_serials = itertools.count()


def primitive(fn, name=None, multiple_results=False):
    """A primitive that computes ``fn``, and whose derivatives are those of its operations."""
    p = core.Primitive(name or f"custom_{next(_serials)}")
    p.multiple_results = multiple_results

    def abstract(*avals, **params):
        types = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)
        out = jax.eval_shape(functools.partial(fn, **params), *types)
        found = [jax.core.ShapedArray(x.shape, x.dtype) for x in jax.tree.leaves(out)]
        return found if p.multiple_results else found[0]

    def jvp(primals, tangents, **params):
        filled = [ad.instantiate_zeros(t) for t in tangents]
        moved = jax.jvp(functools.partial(fn, **params), list(primals), filled)[1]
        return p.bind(*primals, **params), moved

    p.def_abstract_eval(abstract)
    mlir.register_lowering(p, mlir.lower_fun(fn, multiple_results))
    ad.primitive_jvps[p] = jvp
    return p


@contextlib.contextmanager
def restoring_rules():
    """Forgets the rules that are registered or replaced inside it."""
    with mock.patch.dict(RULES), mock.patch.dict(CLAIMS):
        yield
