"""Costs for a workload whose sizes may be open."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from tvm_ext.support import sizes
from tvm_ext.workloads import Workload, results

_Workload = TypeVar("_Workload", bound=Workload)
#: Multiples of the typical sizes. Odd ones show up a plan that only suits sizes which it divides.
#: Small images count twice, since whole patches and streamed weights cost them the most.
_SCALES = (1, 0.5, 0.5, 0.79, 1.41)


@functools.lru_cache(maxsize=1024)
def _samples(workload: _Workload) -> list[tuple[_Workload, float]]:
    """Each with its weight. A fixed workload is its own only sample."""
    if not sizes.is_open(workload):
        return [(workload, 1)]
    found = (sizes.typical(workload, scale) for scale in _SCALES)
    kept = [each for each in found if min(results(each)[0].shape) > 0]
    return [(it, n / len(kept) * kept[0].flops / it.flops) for it, n in Counter(kept).items()]


def expected(workload: _Workload, cost: Callable[[_Workload], float]) -> float:
    """`cost` of the workload. With open sizes, its mean around the typical ones, scaled to them."""
    return sum(cost(each) * weight for each, weight in _samples(workload))
