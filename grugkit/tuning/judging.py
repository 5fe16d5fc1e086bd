"""A model as a metric. It is asked a question about each output, and its replies are stored as any generation is."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from ..backends.backend import Backend, Options, Task
from ..common.messages import count
from ..examples.cells import transcript
from ..metrics.builtins import Columns
from ..serving.handler import FIELD
from ..space import resolve
from .evaluator import MOST_TASKS, Evaluator
from .store import Store

# A reply that repeats the question.
BOTH = re.compile(r"\b(?:yes\W+(?:(?:or|and)\W+)?no|no\W+(?:or|and)\W+yes)\b(?!,? \w+ )", re.I)
# The word must stand by itself, which it does not in "no errors" or in "yes at first sight".
WORD = r"\b(yes|no)(?=[*_\"'`]*(?: ?[^\w\s-]|\s*(?:\n|\Z)| -| (?:it|this|that|the|they|there|i|because|since|as)\b))"
ANY_WORD = re.compile(WORD, re.I)
STATED = re.compile(rf"\b(?:(?:answer|verdict|conclusion|judge?ment)(?: is)?|so|therefore|hence|thus)\W+{WORD}", re.I)
SECOND_THOUGHTS = re.compile(r"\b(?:but|however|wait|although|unless)\b[^.!]*\Z", re.I)  # and cut off
MOST_UNREAD = 0.1  # of the replies
GREEDY = {"temperature": 0, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "max_new_tokens": 8}
# The usual markers of turns. A server's tokenizer cannot be asked for its own.
MARKER = r"<[|｜][^<>\s]+>|<\w+\|>|</?(?:s|bos|eos|start_of_turn|end_of_turn)>|\[/?(?:INST|SYSTEM_PROMPT)\]"
FROM_THE_SWEEP = ("output", "reference", "finish_reason", "new_tokens")


class ModelJudge:
    """Scores an output by a model's yes or no to a question about it."""

    def __init__(self, backend: Backend, question: str) -> None:
        if not isinstance(question, str) or "output" not in FIELD.findall(question):
            raise ValueError(
                'a judge\'s question must show it the {output}, as in \'Does "{output}" mean "{reference}"? Answer '
                f"yes or no.', got {question!r:.80}"
            )
        self.question = question
        self.fields = [name for name in FIELD.findall(question) if name]
        self.signature = f"{backend.identity.label}: {question}"
        changes = {}
        if backend.builds_prompts:
            bare: dict[str, Any] = {"template": "{input}", "system": None, "shots": (), "shorten": "middle"}
            reasons = backend.profile.think_tags and backend.thinking_switch() is not None
            if not reasons:  # a model that reasons keeps its own decoding, and its room
                bare |= {"defaults": {}, "locked": {}}
                changes = GREEDY
            backend = backend.with_profile(backend.profile.replace(**bare))
        self.setting = resolve(changes, backend.resolver)
        self.backend = backend.for_sweep(Options())
        markers = [re.escape(token) for token in backend.added_tokens() if len(token.strip()) > 1]
        self.markers = re.compile("|".join([MARKER, *markers]))
        self._start(Store(None), progress=False)

    def _start(self, store: Store, progress: bool) -> None:
        self.evaluator = Evaluator(self.backend, store, progress=progress)
        self.replies: dict[str, str] = {}  # by question
        self.shortened = 0
        self.warnings: list[str] = []

    def for_run(self, store: Store | None, progress: bool) -> "ModelJudge":
        judge = copy.copy(self)
        judge._start(store or Store(None), progress)
        return judge

    def check(self, examples: Sequence[Columns]) -> None:
        for example in examples:
            for name in self.fields:
                if name not in (*FROM_THE_SWEEP, *example):
                    known = ", ".join(str(column) for column in example if column != "references")
                    raise ValueError(f"the judge's question names {{{name}}}, and the examples have only: {known}")
            if "reference" in self.fields and not example["references"]:
                raise ValueError(f"the judge's question names {{reference}}, and example {example['id']!r} has none")
        self.backend.shortens(self._task(self.question, example_id=None))  # which fails if the model is closed

    def scores(self, predictions: Sequence[str], examples: Sequence[Columns]) -> list[float]:
        """1 for each output that the judge accepts, by any of its references."""
        questions = [self._questions(text, example) for text, example in zip(predictions, examples, strict=True)]
        ids = {text: example["id"] for texts, example in zip(questions, examples, strict=True) for text in texts}
        new = [text for text in ids if text not in self.replies]
        for start in range(0, len(new), MOST_TASKS):
            self._ask([self._task(text, ids[text]) for text in new[start : start + MOST_TASKS]])
        if len(self._unread()) > MOST_UNREAD * len(self.replies):
            raise ValueError(
                f'{self._on_unread()}. End the question with "Answer yes or no.", take a stronger judge, or set '
                "think_tags in its profile if it reasons first. A store keeps what was generated."
            )
        return [float(any(_read(self.replies[text]) == "yes" for text in texts)) for texts in questions]

    def notes(self) -> list[str]:
        notes = list(self.warnings)
        if self._unread():
            notes.append(f"{self._on_unread()}. Those score 0.")
        if self.shortened:
            notes.append(f"{count(self.shortened, 'question')} lost text in the middle to fit the judge's context.")
        return notes

    def _ask(self, tasks: list[Task]) -> None:
        self.shortened += sum(map(self.backend.shortens, tasks))
        if not self.replies:
            self.warnings = self.backend.recognise(self.evaluator.store, tasks)
        for task, outcome in self.evaluator.outcomes(tasks, "Judging").items():
            self.replies[task.example["input"]] = outcome.served.text

    def _task(self, question: str, example_id: object) -> Task:
        return Task({"id": example_id, "input": question}, self.setting, 0 if self.setting["do_sample"] else None)

    def _questions(self, prediction: str, example: Columns) -> list[str]:
        references = example["references"] if "reference" in self.fields else [None]
        return [self._filled({**example, "output": prediction, "reference": text}) for text in references]

    def _filled(self, values: Columns) -> str:
        """Fill in the question, in one pass so that braces in a value stay text. Turn markers are broken up."""

        def text_of(field: re.Match) -> str:
            if not field[1]:
                return field[0][0]
            value = values[field[1]]
            text = transcript(value) if field[1] == "input" else str(value)
            return self.markers.sub(lambda marker: f"{marker[0][0]} {marker[0][1:]}", text)

        return FIELD.sub(text_of, self.question)

    def _unread(self) -> list[str]:
        return [reply for reply in self.replies.values() if _read(reply) is None]

    def _on_unread(self) -> str:
        unread = self._unread()
        questions = count(len(self.replies), "question")
        return f"the judge answered {len(unread):,} of {questions} with neither yes nor no, as in {unread[0]!r:.80}"


def _read(reply: str) -> str | None:
    """The last verdict that a reply states, or else the only one that it gives."""
    reply = BOTH.sub("", reply)
    stated = STATED.findall(reply)
    if stated:
        return stated[-1].lower()
    words = {word.lower() for word in ANY_WORD.findall(reply)}
    if len(words) != 1 or SECOND_THOUGHTS.search(reply):
        return None
    return words.pop()
