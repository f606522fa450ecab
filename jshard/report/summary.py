"""What `explain` finds, as data and as tables."""

from __future__ import annotations

import dataclasses
import html
import linecache
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_CODE_WIDTH, _LAYOUT_WIDTH = 60, 100
_REFUSAL_LINES = 30


@dataclasses.dataclass(frozen=True)
class Transfer:
    """The collectives of one kind that one operation on one line causes.

    Attributes:
      kind: "exchange", "reduction" or "gather".
      collective: XLA's name for it, such as "collective-permute".
      operation: the primitive or kernel that needs it.
      backward: whether it belongs to the operation's gradient.
      source: the user's "file:line", or ``None`` where XLA added the collective on its own.
      count: how many run in one execution.
      nbytes: their result bytes on one device, in all.
      exact: false inside a loop whose trip count depends on data, which counts as one trip.
      note: where rows go round the whole ring, or may, that and the reason.
    """

    kind: str
    collective: str
    operation: str
    backward: bool
    source: str | None
    count: int
    nbytes: int
    exact: bool
    note: str | None = None


@dataclasses.dataclass(frozen=True)
class Argument:
    """A `ShardArray` argument: its bytes on one device, and the share of it that is padding.

    ``padding`` is ``None`` for an abstract array with run-time sizes.
    """

    name: str
    description: str
    nbytes: int
    padding: float | None


@dataclasses.dataclass(frozen=True)
class Intermediate:
    """One device's block of an operation's result. XLA may fuse it away and never store it."""

    operation: str
    source: str | None
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True)
class WholeValue:
    """A value that every device holds whole, or whole along a sharded dim, and the ``reason``."""

    operation: str
    source: str | None
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What one execution of a program moves and holds. All bytes are those of one device.

    Attributes:
      largest: the largest intermediate results, one a line, known before compiling.
      transfers: each exchange, reduction and gather, the largest first.
      collective_bytes: the result bytes of all collectives, a loop's body counted once a trip.
      temp_bytes: the scratch memory that the compiler set aside.
      output_bytes: the outputs, less those that reuse a donated argument.
      device_memory_bytes: a device's memory, where that is known.
      refusal: the compiler's message, if it gave up for lack of memory. There is then no compiled
        program to measure, and its figures are ``None``.
      whole: the largest values that every device holds whole, one a line, but no plain argument.
      pairwise: the largest values of rows by rows that are stored, each with the remedy.
    """

    name: str
    devices: int
    device_kind: str
    arguments: tuple[Argument, ...]
    largest: tuple[Intermediate, ...]
    transfers: tuple[Transfer, ...] = ()
    collective_bytes: int | None = None
    temp_bytes: int | None = None
    argument_bytes: int | None = None
    output_bytes: int | None = None
    code_bytes: int | None = None
    device_memory_bytes: int | None = None
    refusal: str | None = None
    whole: tuple[WholeValue, ...] = ()
    pairwise: tuple[WholeValue, ...] = ()

    @property
    def padding(self) -> float:
        """The share of the sharded arguments' bytes that is padding, where sizes are known."""
        known = [(a.nbytes, a.padding) for a in self.arguments if a.padding is not None]
        return sum(n * share for n, share in known) / max(sum(n for n, _ in known), 1)

    @property
    def memory_bytes(self) -> int | None:
        """Arguments, outputs, scratch memory and code together."""
        parts = self.argument_bytes, self.output_bytes, self.temp_bytes, self.code_bytes
        return None if self.refusal else sum(n or 0 for n in parts)

    @property
    def fits(self) -> bool | None:
        """Whether the program fits a device's memory; ``None`` if that is unknown, as on CPUs."""
        if self.memory_bytes is None:
            return False
        limit = self.device_memory_bytes
        return None if limit is None else self.memory_bytes <= limit

    def __repr__(self) -> str:
        tables = ("\n".join(_aligned(table)) for table in _tables(self))
        return "\n\n".join([_title(self), *tables, *_notes(self)])

    def _repr_html_(self) -> str:
        notes = (f'<pre style="white-space:pre-wrap">{html.escape(n)}</pre>' for n in _notes(self))
        parts = f"<b>{html.escape(_title(self))}</b>", *map(_html, _tables(self)), *notes
        return f'<div style="font:13px sans-serif">{"".join(parts)}</div>'


class _TextTable(NamedTuple):
    """Rows of text, the first being the header, and "<" or ">" for how each column aligns."""

    alignment: str
    rows: Sequence[Sequence[str]]


def _size(nbytes: float | None) -> str:
    if nbytes is None:
        return "unknown"
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _title(report: Report) -> str:
    verdict = {
        None: "",
        True: f": fits in {_size(report.device_memory_bytes)} a device",
        False: f": does not fit in {_size(report.device_memory_bytes)} a device",
    }[report.fits]
    return f"{report.name}, compiled for {report.devices} x {report.device_kind}{verdict}"


def _tables(report: Report) -> list[_TextTable]:
    tables = []
    if report.transfers:
        header: tuple[str, ...] = (
            "transfer",
            "collective",
            "count",
            "bytes",
            "operation",
            "line",
            "code",
        )
        tables.append(_TextTable("<<>><<<", [header, *map(_transfer_row, report.transfers)]))
    if report.arguments:
        rows = [
            (
                a.name,
                _size(a.nbytes),
                "varies" if a.padding is None else f"{a.padding:.0%}",
                _cut(a.description, _LAYOUT_WIDTH),
            )
            for a in report.arguments
        ]
        tables.append(_TextTable("<>><", [("argument", "bytes", "padding", "layout"), *rows]))
    if report.largest:
        blocks = [
            (
                f"{r.dtype}[{','.join(map(str, r.shape))}]",
                _size(r.nbytes),
                r.operation,
                *_line_and_code(r.source),
            )
            for r in report.largest
        ]
        tables.append(
            _TextTable("<><<<", [("large block", "bytes", "operation", "line", "code"), *blocks])
        )
    for title, values in (("held whole", report.whole), ("stored pairs", report.pairwise)):
        held = [
            (
                f"{w.dtype}[{','.join(map(str, w.shape))}]",
                _size(w.nbytes),
                w.operation,
                *_line_and_code(w.source),
                _short(w.reason),
            )
            for w in values
        ]
        header = (title, "bytes", "operation", "line", "code", "reason")
        tables += [_TextTable("<><<<<", [header, *held])] if held else []
    if not report.refusal:
        figures = {
            "collectives": report.collective_bytes,
            "arguments": report.argument_bytes,
            "outputs": report.output_bytes,
            "temp": report.temp_bytes,
            "memory in all": report.memory_bytes,
        }
        totals = [("", *figures), ("a device", *map(_size, figures.values()))]
        tables.append(_TextTable("<>>>>>", totals))
    return tables


def _short(reason: str) -> str:
    return re.sub(r" at \S*/", " at ", reason.replace("`", ""))


def _transfer_row(t: Transfer) -> tuple[str, ...]:
    return (
        t.kind,
        t.collective,
        f"{t.count}{'' if t.exact else '*'}",
        _size(t.nbytes),
        t.operation + (", backward" if t.backward else ""),
        *_line_and_code(t.source),
    )


def _line_and_code(source: str | None) -> tuple[str, str]:
    if source is None:
        return "unknown", ""
    path, _, line = source.rpartition(":")
    code = linecache.getline(path, int(line)).strip()
    return f"{os.path.basename(path)}:{line}", _cut(code, _CODE_WIDTH)


def _notes(report: Report) -> list[str]:
    if report.refusal:
        return ["\n".join(["The compiler gave up:", *report.refusal.splitlines()[:_REFUSAL_LINES]])]
    notes = [] if report.transfers else ["Nothing moves between devices."]
    noted = (t for t in report.transfers if t.note)
    lines = (f"{_line_and_code(t.source)[0]}: {t.operation} {_short(t.note or '')}." for t in noted)
    notes += dict.fromkeys(lines)
    if not all(t.exact for t in report.transfers):
        notes.append("* In a loop whose trip count depends on data, counted as one trip.")
    if any(t.count == 0 for t in report.transfers):
        notes.append("Of a conditional, only the branch that moves most is counted.")
    return notes


def _aligned(table: _TextTable) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table.rows)]
    return [
        "  ".join(
            f"{cell:{side}{n}}" for cell, side, n in zip(row, table.alignment, widths)
        ).rstrip()
        for row in table.rows
    ]


def _html(table: _TextTable) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        cells = []
        for cell, side, title in zip(row, table.alignment, table.rows[0]):
            style = f"padding:2px 8px;text-align:{'left' if side == '<' else 'right'};"
            style += "border-bottom:1px solid #8884;"
            if tag == "td" and title in ("code", "layout"):
                style += "font-family:monospace"
            else:
                style += "white-space:nowrap;"
            if (title, cell) == ("transfer", "gather"):
                style += "color:#d33;font-weight:bold"
            cells.append(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    rows = line("th", table.rows[0]) + "".join(line("td", row) for row in table.rows[1:])
    style = "border-collapse:collapse;margin:8px 0;font:inherit;table-layout:auto"
    return f'<table style="{style}">{rows}</table>'
