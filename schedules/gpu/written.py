"""What the GPU templates share that are written as loops: teams of work-items, and their sums."""

import contextlib
from collections.abc import Iterator, Sequence

from tvm import tirx

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.schedules.gpu.work_items import ceil_div, powers_of_two
from tvm_ext.support.code import Code, Ref
from tvm_ext.support.sizes import expressions, typical


def team_sizes(gpu: Gpu) -> list[int]:
    """Work-items can cooperate only through local memory."""
    return powers_of_two(gpu.max_threads if gpu.local_memory else 1)


class Team:
    """`size` neighbouring work-items, which do one of `jobs` together.

    All of a group must reach each barrier, so the teams beyond the last job repeat that one, and
    store nothing: they are not `real`.
    """

    def __init__(self, code: Code, gpu: Gpu, jobs: int, size: int, at: Sequence[tirx.Var]) -> None:
        self._code, self._gpu, self.size = code, gpu, size
        self.count, (group, self._item) = _teams_in_a_group(gpu, jobs, size), at
        self.number, self.member = self._item // size, self._item % size
        job = group * self.count + self.number
        self.job, self.real = tirx.min(job, jobs - 1), job < jobs

    def memory(self, *shape: int) -> Ref:
        """Floats for each team, whose `number` is the first index."""
        return self._code.shared([self.count, *shape], scope="shared" if self.size > 1 else "local")

    def barrier(self) -> None:
        if self.size > 1:
            self._code.add(tirx.Evaluate(tirx.call_intrin("int32", _BARRIER, "shared")))

    def add_up(self, values: Ref) -> None:
        """Replace each member's `values` by the team's totals."""
        (count,), warp = map(int, values.shape), self._gpu.warp
        shuffled = min(self.size, warp) if self._gpu.family == "cuda" else 1
        for distance in powers_of_two(shuffled)[:-1]:
            for at in range(count):
                other = tirx.call_extern(
                    "float32", "__shfl_xor_sync", _ALL_LANES, values[at], distance
                )
                values[at] = values[at] + other
        # What is left goes through local memory, eight values to a round.
        while shuffled < self.size:
            fan, shared = min(self.size // shuffled, 8), self.memory(count, self.size)
            for at in range(count):
                shared[self.number, at, self.member] = values[at]
            self.barrier()
            first = self.member // (shuffled * fan) * (shuffled * fan)
            for at in range(count):
                parts = [shared[self.number, at, first + n * shuffled] for n in range(fan)]
                values[at] = sum(parts[1:], parts[0])
            shuffled *= fan


_BARRIER = "tirx.tvm_storage_sync"
_ALL_LANES = tirx.const(0xFFFFFFFF, "uint32")


def _teams_in_a_group(gpu: Gpu, jobs: int, size: int) -> int:
    """A small launch takes small groups, so that it still reaches every core."""
    wanted = max(typical(jobs) * size // (4 * gpu.cores), gpu.warp)
    return max(powers_of_two(min(wanted, gpu.max_threads // 2))[-1] // size, 1)


@contextlib.contextmanager
def teams(code: Code, gpu: Gpu, jobs: int, size: int) -> Iterator[Team]:
    """One kernel, with a team for each job."""
    count = _teams_in_a_group(gpu, jobs, size)
    with (
        code.threads("blockIdx.x", expressions(ceil_div(jobs, count))) as group,
        code.threads("threadIdx.x", count * size) as item,
    ):
        yield Team(code, gpu, jobs, size, (group, item))


def zeros(code: Code, *shape: int) -> Ref:
    """An item's own floats."""
    values = code.shared(shape, scope="local")
    with contextlib.ExitStack() as loops:
        values[tuple(loops.enter_context(code.unrolled(size)) for size in shape)] = 0
    return values
