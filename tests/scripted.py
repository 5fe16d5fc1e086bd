"""Stand-ins for a model, which write what a test tells them to."""

import re

import tiny

import grugkit as gk
from grugkit.backends.local.backend import LocalBackend

LABELS = ["red", "green", "blue"]
ROWS = [{"input": f"item{n} shade{n % 3}", "reference": LABELS[n % 3]} for n in range(60)]


def tune(model, rows=ROWS, **options):
    return gk.tune(model, rows, **{"progress": False, "store": None, **options})


def answering(monkeypatch, answer):
    """Every local model then writes `answer(prompt, task)`, as far as its length allows. Its choices all tie."""

    def run(backend, tasks, on_progress):
        for task in tasks:
            if task.setting.get("calibrate"):
                yield task, [0.0] * len(task.setting["choices"])
            else:
                text = answer(backend._job(task).prompt.text, task)
                tokens = [*backend.tokenizer.encode(text, add_special_tokens=False), tiny.EOS]
                yield task, tokens[: task.setting["max_new_tokens"]]
            on_progress(0)

    monkeypatch.setattr(LocalBackend, "run", run)


def reference_of(task):
    return task.example["references"][0]


def answers_shown(prompt):
    return re.findall(r"<\|assistant\|>(.+?)<\|end\|>", prompt)


def rows_of(references, **columns):
    return [{"input": f"question {n}", "reference": text, **columns} for n, text in enumerate(references)]
