"""Which keys and values each row sees. A token's are written to one slot and never moved, so a fork copies nothing.

Relatives are neighbours among the rows, so the rows that see a slot are always a range. A slot is free again once that
range is empty.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

SLOT, LOW, HIGH, POSITION = range(4)  # the lines of `Slots.table`: rows from LOW up to, but not including, HIGH


class Benches(NamedTuple):
    """Runs of neighbouring queries that attend together, to all that any of them sees."""

    widths: np.ndarray  # [benches] how many queries each seats
    sizes: np.ndarray  # [benches] how many slots it attends to
    entries: np.ndarray  # those slots, bench after bench, as columns of `Slots.table`


class Slots:
    def __init__(self) -> None:
        self.table = np.zeros((4, 0), np.int32)
        self.rows = 0
        self.reach = 0  # no slot from here on has been used
        self._free = np.zeros(0, np.int32)

    def __len__(self) -> int:
        return self.table.shape[1]

    def _take(self, count: int) -> np.ndarray:
        used, self._free = self._free[:count], self._free[count:]
        self.reach += (fresh := count - len(used))
        return np.concatenate([used, np.arange(self.reach - fresh, self.reach, dtype=np.int32)])

    def _ranges(self, parents: np.ndarray) -> np.ndarray:
        first_child = np.searchsorted(parents, np.arange(self.rows + 1)).astype(np.int32)
        return first_child.take(self.table[LOW : HIGH + 1])

    def needed_for(self, parents: np.ndarray) -> int:
        low, high = self._ranges(parents)
        return int((low < high).sum()) + len(parents)

    def grow(self, parents: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Move on to the children of these rows, and return the slot of each one's new token."""
        self.table[LOW : HIGH + 1] = self._ranges(parents)
        if (dead := self.table[LOW] == self.table[HIGH]).any():
            self._free = np.concatenate([self.table[SLOT, dead], self._free])
            self.table = self.table.compress(~dead, axis=1)
        self.rows, rows = len(parents), np.arange(len(parents))
        slots = self._take(self.rows)
        self.table = np.hstack([self.table, np.array([slots, rows, rows + 1, positions], np.int32)])
        return slots

    def plant(self, lengths: Sequence[int], shared: Sequence[int]) -> list[np.ndarray]:
        """Add a row for each prompt, which opens with `shared` tokens of the row before. Returns their columns."""
        path, paths, parts, end = np.flatnonzero(self.table[HIGH] == self.rows), [], [self.table], len(self)
        for length, common in zip(lengths, shared, strict=True):
            own = length - common
            paths.append(path := np.concatenate([path[:common], np.arange(end, end := end + own)]))
            rows = np.full(own, self.rows + len(paths) - 1)
            parts.append(np.array([self._take(own), rows, rows, np.arange(common, length)], np.int32))
        self.table = np.hstack(parts)
        for path in paths:
            self.rows += 1
            self.table[HIGH, path] = self.rows
        return paths

    def benches(self, trees: np.ndarray, widest: int) -> Benches:
        """Seat the rows, each tree on as few even benches as hold it."""
        _, starts, tree, rows = np.unique(trees, return_index=True, return_inverse=True, return_counts=True)
        counts = -(-rows // widest)
        bench_of = (counts.cumsum() - counts)[tree] + (np.arange(len(trees)) - starts[tree]) * counts[tree] // rows[
            tree
        ]
        first = bench_of.take(self.table[LOW])
        spans = bench_of.take(self.table[HIGH] - 1) - first + 1
        columns = np.arange(len(self), dtype=np.int32).repeat(spans)
        benches = (first - spans.cumsum() + spans).take(columns) + np.arange(len(columns))
        order = benches.astype(np.min_scalar_type(bench_of[-1])).argsort(kind="stable")
        return Benches(np.bincount(bench_of), np.bincount(benches), columns.take(order))


def alike(sizes: np.ndarray, waste: int, most: int) -> Iterator[np.ndarray]:
    """Groups of benches to pad to one size: of up to `most` slots, and cut wherever that saves `waste` of them."""
    order = np.argsort(-sizes, kind="stable")
    while len(order):
        largest = sizes[order[0]]
        group = order[: max(most // largest, 1)]
        while (saved := (largest - sizes[group]) * np.arange(len(group), 0, -1)).max() > waste:
            group = group[: saved.argmax()]
        yield group
        order = order[len(group) :]
