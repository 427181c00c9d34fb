"""What one use of a primitive consists of, apart from its arrays."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from jaxdnn._core.settings import Settings

Widths = tuple[int, ...]


class Arrays(dict[str, Any]):
    """Arrays by name. An optional one that is absent reads as `None`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.get(name)


@dataclass(frozen=True)
class Call:
    """The one parameter of every primitive. A batched array is `(*instances, *batch, ...)`."""

    spec: Any  # The op's own options: a frozen dataclass.
    settings: Settings  # Copied here, since lowering runs outside the user's `with`.
    implementation: str | None
    operands: tuple[str, ...]
    results: tuple[str, ...]
    batch_ndim: int
    instances: tuple[Hashable, ...] = ()  # For each vmap outside the batch: its pooled name.
    notes: tuple[tuple[str, str], ...] = ()  # For `explain`: an op's name, and a remark on it.
    sections: tuple[tuple[str, Widths], ...] = ()  # Of the arrays that have some: sections.py.

    def widths(self, name: str) -> Widths:
        return dict(self.sections).get(name, ())

    def __str__(self) -> str:
        return f"{self.spec} {' '.join(self.operands)} -> {' '.join(self.results)}"
