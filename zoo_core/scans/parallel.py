"""Process the sequences of one case in parallel threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor


def map_sequences[Value](names: Iterable[str], task: Callable[[str], Value]) -> dict[str, Value]:
    """Return `{name: task(name)}` for the sequence `names`, computed in a thread pool."""
    names = list(names)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(names, pool.map(task, names), strict=True))
