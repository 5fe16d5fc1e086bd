"""A thinking budget: the most tokens of reasoning, after which its closing tag is written for the model."""

import dataclasses
from typing import Any

from ..core import PARTS, Job, Prompt, Setting
from ..texts import opens_reasoning
from .constraints import Constraining, Constraint

THINKING_MESSAGE = "\n\nI am out of time, so I will answer now.\n"
MOST_BYTES_MISSING = 3  # of an unfinished character. Waiting any longer would be for bytes that make none.


class Budget(Constraining):
    serves = {"thinking_budget", "thinking_message"}

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        setting = dict(setting)
        budget = setting.pop("thinking_budget", None)
        tags = self.profile.get("think_tags")
        is_bound = setting.get("json_schema") or setting.get("choices")  # which holds only after the tags
        if tags and (budget is not None or is_bound):
            message = "" if budget is None else self.profile.get("thinking_message", THINKING_MESSAGE)
            opened = opens_reasoning(prompt.text, tags)
            setting["reasoning"] = {"tags": tags, "opened": opened, "budget": budget, "message": message}
            if is_bound and self.facts["chats"] and self.profile.get("chat") is not False:
                setting["reasoning"]["gap"] = "\n\n"
        return super().job(prompt, setting, seed)

    def constraint(self, job: Job) -> Constraint | None:
        if not job.keywords.get("reasoning"):
            return None
        return Thinking.start(self.tokenizer, **job.keywords["reasoning"])


@dataclasses.dataclass(frozen=True)
class Thinking:
    """A constraint that follows a reply to its closing tag, and writes that tag once the budget is spent."""

    tokenizer: Any = dataclasses.field(repr=False)
    tags: tuple[str, str]
    budget: int | None
    ending: tuple[int, ...]  # the message and the closing tag
    opened_at: int | None  # the number of new tokens up to the end of the opening tag
    gap: str = ""  # the white space that a chat model may put between the closing tag and a constrained answer
    tokens: tuple[int, ...] = ()
    ending_written: int = 0

    @classmethod
    def start(
        cls, tokenizer: Any, tags: Any, opened: bool, budget: int | None, message: str, gap: str = ""
    ) -> "Thinking":
        """`opened`: the prompt has the opening tag."""
        opening, closing = tags
        ending = tuple(tokenizer.encode(message + closing, add_special_tokens=False))
        if closing not in tokenizer.decode(ending):
            raise ValueError(f"this tokenizer cannot write the closing tag {closing!r}; correct think_tags")
        return cls(tokenizer, (opening, closing), budget, ending, 0 if opened else None, gap)

    def allowed(self) -> int | None:
        if self.ending_written or self._is_spent():
            return self.ending[self.ending_written]
        return None

    def after(self, token: int) -> "Thinking | None":
        if self.allowed() is not None:
            if self.ending_written + 1 == len(self.ending):
                return None
            return dataclasses.replace(self, ending_written=self.ending_written + 1)
        longer = dataclasses.replace(self, tokens=(*self.tokens, token))
        opening, closing = self.tags
        tail = longer.tail()
        if closing in tail:
            return None
        if self.opened_at is None and opening in tail:
            return dataclasses.replace(longer, opened_at=len(longer.tokens))
        return longer

    def tail(self) -> str:
        """Enough of the text to hold a tag that the last token completes. A token has at least one byte."""
        longest = max(len(tag.encode()) for tag in self.tags)
        return self.tokenizer.decode(self.tokens[-longest - 1 :])

    def _is_spent(self) -> bool:
        if self.budget is None or self.opened_at is None:
            return False
        over = len(self.tokens) - self.opened_at - self.budget
        if 0 <= over < MOST_BYTES_MISSING:
            return not self.tokenizer.decode(self.tokens).endswith("\N{REPLACEMENT CHARACTER}")
        return over >= 0


PARTS.append(Budget)
