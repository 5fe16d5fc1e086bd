"""Which prefixes exist. A prefix that several searches reach is one node, and so is computed once."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """A prompt (no parent), or a prompt and some new tokens."""

    parent: "Node | None"
    token: int
    prompt: int  # which of the batch's prompts it grows from
    depth: int  # the number of new tokens
    row: int  # its place in its level, and so in that level's logits

    def tokens(self, last: int | None = None) -> tuple[int, ...]:
        """The new tokens that lead here, or only the last few."""
        tokens: list[int] = []
        node = self
        while node.parent is not None and len(tokens) != last:
            tokens.append(node.token)
            node = node.parent
        return tuple(reversed(tokens))


@dataclass(frozen=True)
class Level:
    """All live prefixes of one depth, a list entry per row."""

    depth: int
    parents: list[int]  # rows of the level before
    tokens: list[int]
    prompts: list[int]


class Tree:
    """The trees of a batch of prompts, grown in lockstep one level at a time."""

    def __init__(self, prompts: int) -> None:
        self.roots = [Node(None, -1, prompt=index, depth=0, row=index) for index in range(prompts)]
        self._depth = 0
        self._next: dict[tuple[int, int], Node] = {}

    def child(self, parent: Node, token: int) -> Node:
        """The prefix that `token` makes of `parent`. Only a first request adds a row."""
        key = (parent.row, token)
        if key not in self._next:
            self._next[key] = Node(parent, token, parent.prompt, parent.depth + 1, row=len(self._next))
        return self._next[key]

    def close_level(self) -> Level:
        """The children asked for since the last call. Prefixes that nobody extended are gone."""
        nodes, self._next = self._next, {}
        self._depth += 1
        return Level(
            depth=self._depth,
            parents=[row for row, _ in nodes],
            tokens=[token for _, token in nodes],
            prompts=[node.prompt for node in nodes.values()],
        )
