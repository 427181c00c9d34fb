"""Times whole steps by the wall clock."""

import statistics
import time
from collections.abc import Callable
from typing import Any

ROUNDS = 3
_SECONDS_OF_A_ROUND = 0.2


def timer(step: Callable[[], Any], wait: Callable[[Any], Any]) -> Callable[[], float]:
    """Warms the step up. Each call of the result queues a round of steps, and gives their mean."""

    def mean(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = step()
        wait(result)
        return (time.perf_counter() - start) / count

    mean(1)
    count = int(_SECONDS_OF_A_ROUND / mean(2)) + 1
    return lambda: mean(count)


def seconds(step: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    one_round = timer(step, wait)
    return statistics.median(one_round() for _ in range(ROUNDS))
