"""Runs the code in the README, the manual and the docstrings."""

import contextlib
import doctest
import importlib
import inspect
import io
import pathlib
import re
import tempfile
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
MODULES = sorted(
    ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for p in ROOT.glob("jshard/**/*.py")
    if b">>> " in p.read_bytes()
)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", read(page))


def blocks(page):
    """Each python block, compiled so that a traceback shows its line in the page."""
    text = read(page)
    for block in re.finditer(r"(?ms)^```python\n(.*?)^```$", text):
        above = "\n" * text.count("\n", 0, block.start(1))
        yield compile(above + block[1], ROOT / page, "exec")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings}


def named(names):
    return parameterized.named_parameters((re.sub(r"\W", "_", n), n) for n in names)


class DocsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.enter_context(tempfile.TemporaryDirectory())))
        # On exit this undoes an example's own call of jax.set_mesh.
        self.enter_context(jax.set_mesh(jax.sharding.get_mesh()))

    @named(page for page in PAGES if "```python\n" in read(page))
    def test_page_runs(self, page):
        namespace = {"__name__": "page"}
        for block in blocks(page):
            exec(block, namespace)
        for x in namespace.values():
            if inspect.isclass(x) and issubclass(x, unittest.TestCase) and x.__module__ == "page":
                result = unittest.defaultTestLoader.loadTestsFromTestCase(x)(unittest.TestResult())
                self.assertEqual(result.errors + result.failures, [])

    @named(PAGES)
    def test_links_lead_somewhere(self, page):
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`.*?`", "", prose(page))):
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            self.assertTrue(target.exists(), link)
            if anchor:
                self.assertIn(anchor, anchors(target), link)

    @named(MODULES)
    def test_docstrings_run(self, name):
        mesh = jax.make_mesh((4,), ("x",))
        names = {"jax": jax, "jnp": jnp, "np": np, "jshard": jshard, "P": P, "mesh": mesh}
        names |= {"NamedSharding": NamedSharding, "rows": NamedSharding(mesh, P("x"))}
        runner, log = (
            doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS),
            io.StringIO(),
        )
        for test in doctest.DocTestFinder().find(importlib.import_module(name), globs=names):
            runner.run(test, out=log.write)
        self.assertEqual(runner.failures, 0, log.getvalue())
        self.assertGreater(runner.tries, 0)
