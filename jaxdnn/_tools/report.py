"""What `explain` returns, and the table that it prints as."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

Cells = Sequence[Sequence[str]]  # The heading comes first.


@dataclass(frozen=True)
class Row:
    """One call. Backward passes have rows of their own, such as `batch_norm_grad`."""

    op: str
    implementation: str
    reason: str
    shapes: str
    fused: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """The calls of a function, in order. It prints as a table, in which equal rows are counted."""

    rows: tuple[Row, ...]

    def _cells(self) -> Cells:
        return [("op", "calls", "shapes", "fused", "runs on", "why")] + [
            (row.op, str(n), row.shapes, " ".join(row.fused), row.implementation, row.reason)
            for row, n in Counter(self.rows).items()
        ]

    def __repr__(self) -> str:
        cells = self._cells()
        if len(cells) == 1:
            return "no jaxdnn ops"
        widths = [max(map(len, column)) for column in zip(*cells)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in row)
            return f"<tr>{''.join(cells)}</tr>"

        head, *body = self._cells()
        return f"<table>{line('th', head)}{''.join(line('td', row) for row in body)}</table>"
