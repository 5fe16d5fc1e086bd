"""Choosing one of several sampled answers, without a reference. An answer is None if its reasoning was cut off."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..core import PARTS, EndpointHandler, Job, Prompt, Setting, require
from ..texts import as_ids
from ..words import WORD, folded, normalised

SELECTION_RULES = ("consensus", "vote", "vote_number")


class Candidates(EndpointHandler):
    serves = {"candidates", "select"}

    def checked(self, name: str, value: Any) -> Any:
        if name != "select":
            return super().checked(name, value)
        rule = checked_rule(value)
        require(rule in SELECTORS, f'this handler cannot serve select={rule!r}: export it with handler="full"')
        return rule

    def setting(self, changes: Setting) -> Setting:
        setting = super().setting(changes)
        self.check_limit("candidates", setting.get("candidates", 1))
        return setting

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        """It makes one candidate."""
        return super().job(prompt, without_candidates(setting), seed)

    def answer(self, job: Job, setting: Setting) -> dict[str, Any]:
        count = setting.get("candidates", 1)
        if count == 1:
            return super().answer(job, setting)
        if job.seed is None:
            outputs = [without_padding(row, job) for row in self.generate(job, count)]
        else:  # the rows of a batch share one random stream
            outputs = [self.generate(job._replace(seed=seed))[0] for seed in candidate_seeds(job.seed, count)]
        candidates = [self.read(job, tokens) for tokens in outputs]
        answers = [None if each.get("think_cut_off") else each["answer"] for each in candidates]
        return candidates[SELECTORS[setting.get("select", "consensus")](answers).number]


def checked_rule(value: Any) -> str:
    require(value in SELECTION_RULES, f"select must be one of {', '.join(SELECTION_RULES)}, got {value!r:.80}")
    return value


def without_candidates(setting: Setting) -> Setting:
    return {name: value for name, value in setting.items() if name not in Candidates.serves}


def without_padding(tokens: list[int], job: Job) -> list[int]:
    """A row of a batch is padded after its end token, or after a stop string."""
    for position, token in enumerate(tokens):
        if token in as_ids(job.keywords["eos_token_id"]):
            return tokens[: position + 1]
    end = len(tokens)
    while end and tokens[end - 1] == job.keywords["pad_token_id"]:
        end -= 1
    return tokens[:end]


class Selection(NamedTuple):
    number: int  # of the candidate, from 0
    share: float  # of the votes, or its mean ROUGE-1 F1 to all


def candidate_seeds(seed: int, count: int) -> list[int]:
    return [(seed + number) % 2**64 for number in range(count)]


def by_consensus(answers: Sequence[str | None]) -> Selection:
    """The answer with the highest summed ROUGE-1 F1 to all of them, itself included."""
    counts = [Counter(WORD.findall(folded(answer or ""))) for answer in answers]

    def f1(ours: Counter[str], theirs: Counter[str]) -> float:
        return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)

    return best_supported([sum(f1(ours, theirs) for theirs in counts) for ours in counts], answers)


def by_vote(answers: Sequence[str | None], read: Callable[[str], Hashable] = normalised) -> Selection:
    """The commonest answer, as `read` has it. One that is blank, or reads as None, has no vote."""
    ballots = [None if answer is None else read(answer) for answer in answers]
    votes = Counter(ballot for ballot in ballots if ballot not in (None, ()))
    return best_supported([votes[ballot] for ballot in ballots], answers)


def best_supported(support: Sequence[float], answers: Sequence[str | None]) -> Selection:
    """The first that has any text wins a tie, however its sum was rounded."""
    has_text = [bool(answer and answer.strip()) for answer in answers]
    number = max(range(len(support)), key=lambda number: (round(support[number], 9), has_text[number]))
    return Selection(number, support[number] / len(support))


SELECTORS: dict[str, Callable[..., Selection]] = {"consensus": by_consensus, "vote": by_vote}
PARTS.append(Candidates)
