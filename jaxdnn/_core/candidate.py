"""One way to run an op, and the order in which the ways are tried."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site

Native = Callable[[Site, Any, Arrays], Mapping[str, Any]]
Estimate = Callable[[Site, Any, Arrays], float | None]


@dataclass(frozen=True)
class Candidate:
    """`run(site, spec, arrays)` computes one shard, and `None` stands for the op's definition.

    `estimate` takes the same arguments, with types in place of the arrays. It returns the expected
    microseconds, or `None` for a kind of problem that is not this candidate's concern. Either may
    raise `Unsupported` with the reason. Candidates without an estimate keep their order.
    """

    platform: str
    implementation: str
    run: Native | None
    estimate: Estimate = lambda site, spec, types: 0.0
    name: str = ""
    takes_sections: bool = False  # Otherwise XLA concatenates them before it, and splits after it.

    def __str__(self) -> str:
        return self.name or self.implementation


def rank(
    candidates: Sequence[Candidate], site_of: Callable[[Candidate], Site], spec: Any, types: Arrays
) -> tuple[list[tuple[Candidate, float]], list[tuple[Candidate, str]]]:
    """Those that can serve, the best first, with their times, and the refusals of the others."""
    able, refusals = [], []
    for candidate in candidates:
        try:
            if (microseconds := candidate.estimate(site_of(candidate), spec, types)) is not None:
                able.append((candidate, microseconds))
        except Unsupported as error:
            refusals.append((candidate, str(error)))
    return sorted(able, key=lambda pair: (not site_of(pair[0]).asked, pair[1])), refusals
