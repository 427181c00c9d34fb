"""Times whole steps by the wall clock."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxdnn._tools.running import mean_seconds

ROUNDS = 3
_SECONDS_OF_A_ROUND = 0.2


def timer(step: Callable[[], Any], wait: Callable[[Any], Any]) -> Callable[[], float]:
    """Warms the step up. Each call of the result queues a round of steps, and gives their mean."""
    mean = partial(mean_seconds, step, wait)
    mean(1)
    count = int(_SECONDS_OF_A_ROUND / mean(2)) + 1
    return lambda: mean(count)


def seconds(step: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    one_round = timer(step, wait)
    return statistics.median(one_round() for _ in range(ROUNDS))
