"""Choosing among candidates by the number that each gives as its answer."""

import functools

from ..core import PARTS
from ..numbers import number_in
from .candidates import SELECTORS, Candidates, by_vote


class NumberVote(Candidates):
    serves = {"select=vote_number"}


SELECTORS["vote_number"] = functools.partial(by_vote, read=number_in)
PARTS.append(NumberVote)
