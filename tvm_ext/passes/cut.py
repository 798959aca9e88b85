"""The minimum cut between host and device, which is the cheapest set of copies."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Sequence

#: Stands for whatever is on the host in any case.
HOST = "the host"
_DEVICE = object()


def cheapest_host_side(
    tensors: Sequence[tuple[set[str], int]], on_host: Collection[str], movable: Collection[str]
) -> set[str]:
    """The fewest of `movable` to join `on_host`, so that the tensors on both sides cost least.

    Only neighbours of `on_host`, and their neighbours in turn, may move.
    """
    near, count = set(on_host), 0
    while count != len(near):
        count = len(near)
        near |= {user for users, _ in tensors if users & near for user in users if user in movable}

    def node(user: str) -> Hashable:
        return HOST if user == HOST or user in on_host else user if user in near else _DEVICE

    # A tensor is one edge of its cost, which everyone who touches it reaches from both ends.
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(int))
    for number, (users, cost) in enumerate(tensors):
        room[number, "in"][number, "out"] = cost
        for user in map(node, users):
            room[user][number, "in"] = room[number, "out"][user] = math.inf
    while _DEVICE in (came_from := _reachable(room)):
        path = [_DEVICE]
        while path[-1] != HOST:
            path.append(came_from[path[-1]])
        flow = min(room[start][end] for end, start in itertools.pairwise(path))
        for end, start in itertools.pairwise(path):
            room[start][end] -= flow
            room[end][start] += flow
    return {user for user in movable if user in came_from}


def _reachable(room: dict[Hashable, dict[Hashable, float]]) -> dict[Hashable, Hashable]:
    came_from: dict[Hashable, Hashable] = {HOST: None}
    pending: deque[Hashable] = deque([HOST])
    while pending:
        start = pending.popleft()
        for end, left in room[start].items():
            if left > 0 and end not in came_from:
                came_from[end] = start
                pending.append(end)
    return came_from
