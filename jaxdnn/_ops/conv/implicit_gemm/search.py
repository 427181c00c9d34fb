"""Finds a fast plan without costing all of them, of which a problem has about a thousand."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jaxdnn._core.errors import Unsupported

Plan = TypeVar("Plan")
Picks = tuple[int, ...]  # The place of an option in each choice.
_HOPELESS = 1.2  # An option that was this much slower than the best is not tried again.


@dataclass(frozen=True)
class Space(Generic[Plan]):
    """`plans` takes one option of each choice, and returns the plans that fit those."""

    choices: Sequence[Sequence[Any]]  # The most promising option of each comes first.
    plans: Callable[..., Iterable[Plan]]

    def __iter__(self) -> Iterator[Plan]:
        for options in itertools.product(*self.choices):
            yield from self.plans(*options)

    def best_at(self, cost: Callable[[Plan], float], picks: Picks) -> tuple[float, Plan | None]:
        plans = self.plans(*(choice[pick] for choice, pick in zip(self.choices, picks)))
        costed = ((cost(plan), plan) for plan in plans)
        return min(costed, key=lambda pair: pair[0], default=(math.inf, None))

    def search(self, cost: Callable[[Plan], float]) -> Picks:
        """Changes one choice at a time, for as long as that helps."""
        cost_of = functools.cache(lambda picks: self.best_at(cost, picks)[0])
        options = [[*range(len(choice))] for choice in self.choices]

        def improved(own: Picks) -> Picks:
            for i, picks in enumerate(options):
                tried = [(*own[:i], pick, *own[i + 1 :]) for pick in picks]
                own = min([own, *tried], key=cost_of)
                # An option that does not fit may do so once another choice has changed.
                hopeless = _HOPELESS * cost_of(own)
                options[i] = [
                    other[i] for other in tried if not hopeless < cost_of(other) < math.inf
                ]
            return own

        own = next((p for p in itertools.product(*options) if cost_of(p) < math.inf), None)
        if own is None:
            raise Unsupported("what its smallest tile reads does not fit in shared memory")
        while (better := improved(own)) != own:
            own = better
        return own
