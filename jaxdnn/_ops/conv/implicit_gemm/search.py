"""Finds a fast plan without costing all of them, of which a problem has about a thousand."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class Space(Generic[Plan]):
    """`plans` takes one option of each choice, and returns the plans that fit those."""

    choices: Sequence[Sequence[Any]]  # The most promising option of each comes first.
    plans: Callable[..., Iterable[Plan]]

    def __iter__(self) -> Iterator[Plan]:
        for options in itertools.product(*self.choices):
            yield from self.plans(*options)

    def cheapest(self, cost: Callable[[Plan], float]) -> tuple[float, Plan | None]:
        """Changes one choice at a time, for as long as that helps."""

        @functools.cache
        def best_of(options: tuple[Any, ...]) -> tuple[float, Plan | None]:
            costed = ((cost(plan), plan) for plan in self.plans(*options))
            return min(costed, key=lambda pair: pair[0], default=(math.inf, None))

        def cost_of(options: tuple[Any, ...]) -> float:
            return best_of(options)[0]

        def improved(own: tuple[Any, ...]) -> tuple[Any, ...]:
            for i, choice in enumerate(self.choices):
                own = min([own, *((*own[:i], o, *own[i + 1 :]) for o in choice)], key=cost_of)
            return own

        every = itertools.product(*self.choices)
        own = next((options for options in every if cost_of(options) < math.inf), None)
        if own is None:
            return math.inf, None
        while (better := improved(own)) != own:
            own = better
        return best_of(own)
