"""Which keys and values each row sees. A token's are written to one slot and never moved, so a fork copies nothing.

The descendants of a row are neighbours, so the rows that see a slot are always a range. A slot is free again once that
range is empty.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# `Slots.table` has a column for each slot in use, with these lines. Rows from LOW to HIGH - 1 see the slot.
SLOT, LOW, HIGH, POSITION = range(4)


class QueryBlocks(NamedTuple):
    """Runs of neighbouring queries. A block attends to every slot that any of its queries sees, under a mask."""

    widths: np.ndarray  # [blocks] how many queries each has
    sizes: np.ndarray  # [blocks] how many slots it attends to
    columns: np.ndarray  # those slots, block after block, as columns of `Slots.table`


class Slots:
    def __init__(self) -> None:
        self.table = np.zeros((4, 0), np.int32)
        self.rows = 0
        self.high_water = 0  # no slot from here on has been used
        self._free = np.zeros(0, np.int32)

    def __len__(self) -> int:
        return self.table.shape[1]

    def _allocate(self, count: int) -> np.ndarray:
        reused = self._free[:count]
        self._free = self._free[count:]
        fresh = np.arange(count - len(reused), dtype=np.int32) + self.high_water
        self.high_water += len(fresh)
        return np.concatenate([reused, fresh])

    def _child_ranges(self, parents: np.ndarray) -> np.ndarray:
        """Each slot's LOW and HIGH among the children of today's rows."""
        first_child = np.searchsorted(parents, np.arange(self.rows + 1)).astype(np.int32)
        return first_child.take(self.table[LOW : HIGH + 1])

    def needed_for(self, parents: np.ndarray) -> int:
        low, high = self._child_ranges(parents)
        return int((low < high).sum()) + len(parents)

    def advance(self, parents: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Replace the rows with these children, and return the slot of each one's new token."""
        self.table[LOW : HIGH + 1] = self._child_ranges(parents)
        unseen = self.table[LOW] == self.table[HIGH]
        if unseen.any():
            self._free = np.concatenate([self.table[SLOT, unseen], self._free])
            self.table = self.table.compress(~unseen, axis=1)
        self.rows = len(parents)
        rows = np.arange(self.rows)
        slots = self._allocate(self.rows)
        self.table = np.hstack([self.table, np.array([slots, rows, rows + 1, positions], np.int32)])
        return slots

    def add_prompts(self, lengths: Sequence[int], shared: Sequence[int]) -> list[np.ndarray]:
        """Add a row for each prompt, whose first `shared` tokens are the previous row's. Returns each one's columns."""
        columns = np.flatnonzero(self.table[HIGH] == self.rows)  # those of the last row
        all_columns: list[np.ndarray] = []
        parts = [self.table]
        end = len(self)
        for length, common in zip(lengths, shared, strict=True):
            own = length - common
            rows = np.full(own, self.rows + len(all_columns))
            parts.append(np.array([self._allocate(own), rows, rows, np.arange(common, length)], np.int32))
            columns = np.concatenate([columns[:common], np.arange(end, end + own)])
            all_columns.append(columns)
            end += own
        self.table = np.hstack(parts)
        for columns in all_columns:
            self.rows += 1
            self.table[HIGH, columns] = self.rows
        return all_columns

    def query_blocks(self, trees: np.ndarray, max_width: int) -> QueryBlocks:
        """Divide each tree's rows evenly into as few blocks as hold them. `trees` has an entry for each row."""
        _, first_row, tree_of, row_counts = np.unique(trees, return_index=True, return_inverse=True, return_counts=True)
        block_counts = (row_counts + max_width - 1) // max_width
        first_block = block_counts.cumsum() - block_counts
        row_in_tree = np.arange(len(trees)) - first_row[tree_of]
        block_of = first_block[tree_of] + row_in_tree * block_counts[tree_of] // row_counts[tree_of]

        # A slot is listed once for each block that its range of rows touches.
        lowest_block = block_of.take(self.table[LOW])
        spans = block_of.take(self.table[HIGH] - 1) - lowest_block + 1
        columns = np.arange(len(self), dtype=np.int32).repeat(spans)
        first_entry = spans.cumsum() - spans
        blocks = (lowest_block - first_entry).take(columns) + np.arange(len(columns))
        order = blocks.astype(np.min_scalar_type(block_of[-1])).argsort(kind="stable")  # small types sort faster
        return QueryBlocks(np.bincount(block_of), np.bincount(blocks), columns.take(order))


def group_by_size(sizes: np.ndarray, max_padding: int, max_total: int) -> Iterator[np.ndarray]:
    """Groups of indices to pad to one size, largest first. A group is cut wherever that saves over `max_padding`."""
    order = np.argsort(-sizes, kind="stable")
    while len(order):
        largest = sizes[order[0]]
        group = order[: max(max_total // largest, 1)]
        while True:
            saved_by_cut = (largest - sizes[group]) * np.arange(len(group), 0, -1)
            if saved_by_cut.max() <= max_padding:
                break
            group = group[: saved_by_cut.argmax()]
        yield group
        order = order[len(group) :]
