"""Writes api.md from the docstrings of the public names: ``python docs/make_api.py``."""

import importlib
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

PAGE = pathlib.Path(__file__).with_name("api.md")
MODULES = ("", ".ops", ".nn", ".graph", ".checkpoint", ".testing", ".validation", ".report")
INTRODUCTION = """# API reference

`python docs/make_api.py` writes this page from the docstrings. The examples assume:

```python
import jax, jax.numpy as jnp, numpy as np, jshard
from jax.sharding import NamedSharding, PartitionSpec as P

mesh = jax.make_mesh((4,), ("x",))
rows = NamedSharding(mesh, P("x"))
```"""


def page() -> str:
    """The text of the reference."""
    index, entries, seen = ["| Module | Names |", "|---|---|"], [], set()
    for module in (importlib.import_module(f"jshard{name}") for name in MODULES):
        public = {n: getattr(module, n) for n in sorted(module.__all__, key=str.lower)}
        public = {n: x for n, x in public.items() if id(x) not in seen}
        if not public:
            continue
        seen.update(map(id, public.values()))
        links = (f"[`{n}`](#{module.__name__.replace('.', '')}{n.lower()})" for n in public)
        index.append(f"| `{module.__name__}` | {', '.join(links)} |")
        entries += [f"## {module.__name__}", _markdown(module.__doc__)]
        for name, x in public.items():
            entries += _entry(f"{module.__name__}.{name}", x)
    return "\n\n".join([INTRODUCTION, "\n".join(index), *entries]) + "\n"


def _entry(name: str, x: Any) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isclass(x) and issubclass(x, BaseException):
        yield f"A kind of {' and '.join(f'`{base.__name__}`' for base in x.__bases__)}."
    else:
        yield f"```py\n{name}{_signature(x)}\n```"
    yield _markdown(x.__doc__)
    if inspect.isclass(x) and (members := list(_members(x))):
        yield "\n".join(["| Member | Meaning |", "|---|---|", *members])


def _members(cls: type) -> Iterator[str]:
    for name, member in vars(cls).items():
        is_public = name == "__call__" or not name.startswith("_")
        is_code = inspect.isroutine(member) or isinstance(member, property)
        if is_public and is_code and member.__doc__:
            call = _signature(member) if inspect.isfunction(member) else ""
            yield f"| `{name}{call}` | {' '.join(_markdown(member.__doc__).split())} |"


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _signature(x: Any) -> str:
    """Without annotations, and without reprs that differ between runs or versions."""
    parameters = []
    for p in inspect.signature(x.__init__ if inspect.isclass(x) else x).parameters.values():
        default = p.default
        if default is not p.empty and not isinstance(default, str | int | float | tuple | None):
            default = _Verbatim(default.__name__ if inspect.isclass(default) else "...")
        if p.name != "self" and not p.name.startswith("_"):
            parameters.append(p.replace(annotation=p.empty, default=default))
    return str(inspect.Signature(parameters))


def _markdown(docstring: str) -> str:
    paragraphs = []
    for text in inspect.cleandoc(docstring).split("\n\n"):
        if text.startswith(">>>"):
            text = f"```pycon\n{text}\n```"
        else:
            text = text.replace("``", "`")
            if section := re.fullmatch(r"(\w+:)\n( .*)", text, re.DOTALL):
                items = re.sub(r"(?m)^ +", "  ", textwrap.dedent(section[2]))
                text = f"{section[1]}\n\n" + re.sub(r"(?m)^([*\w][*\w, ]*):", r"- `\1`:", items)
        paragraphs.append(text)
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
