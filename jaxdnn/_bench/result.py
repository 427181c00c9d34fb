"""One benchmark case's outcome."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Result:
    case: str
    seconds: dict[str, float]  # Under "jaxdnn", and under each peer's name.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def speedups(self) -> dict[str, float]:
        ours = self.seconds["jaxdnn"]
        return {peer: time / ours for peer, time in self.seconds.items() if peer != "jaxdnn"}

    def __str__(self) -> str:
        peers = (f"  {p} {self.seconds[p] * 1e3:.3f} ({r:.2f}x)" for p, r in self.speedups.items())
        lines = [f"{self.case:32} jaxdnn {self.seconds['jaxdnn'] * 1e3:.3f} ms{''.join(peers)}"]
        return "\n    ".join(lines + [f"{k}: {_text(v)}" for k, v in self.details.items()])


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(part)}" for name, part in value.items())
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
