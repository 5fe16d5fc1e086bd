"""What a sweep may expect of every back end, with transformers alone as the oracle."""

import contextlib
import json
import shutil

import pytest
import tiny
from handlers import HANDLERS, HEAD
from handling import handler_of
from mock_server import serving

import grugkit as gk
from grugkit.backends.backend import Options, Task
from grugkit.evidence.records import description_from_record, description_to_record
from grugkit.space import resolve

KINDS = {
    "tree": Options("tree", max_rows=4),
    "generate": Options("generate"),
    "ray": Options(workers=1),
    "own handler": Options(max_rows=4),
    "vllm": Options(),
    "handler": Options(),
}
DEFAULTS = {"max_new_tokens": 8, "repetition_penalty": 1.1}
POINTS = [{}, {"num_beams": 3}, {"temperature": 1.2}, {"max_new_tokens": 3}]


@pytest.fixture(scope="module", params=KINDS)
def backend(request, llama, tmp_path_factory):
    if request.param == "own handler":
        folder = shutil.copytree(llama, tmp_path_factory.mktemp("own") / "model")
        (folder / "handler.py").write_text(HEAD + HANDLERS["clean"])
        model = gk.load_handler(folder)
    else:
        profile = gk.Profile(defaults={**DEFAULTS, "do_sample": False}, strip_output=True)
        model = gk.load(llama, profile, device="meta" if request.param == "ray" else "cpu")
    with contextlib.ExitStack() as stack:
        if request.param in ("vllm", "handler"):
            model = gk.connect(stack.enter_context(serving(handler_of(model))).url, kind=request.param, profile=profile)
        backend = model.backend.for_sweep(KINDS[request.param])
        stack.enter_context(backend.opened())
        yield backend


def kind_of(backend):
    return backend.describe().server


def tasks_for(backend, inputs=("Hi", "Why is it so?")):
    points = [POINTS[0], {"repetition_penalty": 1.6}, *POINTS[2:]] if kind_of(backend) == "vllm" else POINTS
    settings = [resolve(point, backend.resolver) for point in points]
    assert backend.check_settings(settings, [], []) == []
    examples = [{"id": text, "input": text, "references": []} for text in inputs]
    return [Task(example, s, 7 if s["do_sample"] else None) for example in examples for s in settings]


def test_each_task_comes_back_once_with_what_generate_writes(backend):
    tasks, before, oracle, words = tasks_for(backend), backend.work.to_dict(), tiny.model(), tiny.tokenizer()
    shares = []
    done = list(backend.run(tasks, shares.append))
    assert shares and all(0 < share <= 1 for share in shares)
    assert sorted(tasks.index(task) for task, _ in done) == list(range(len(tasks)))
    for task, record in done:
        generation = backend.read(task, json.loads(json.dumps(record)))
        ids = words(f"<|user|>{task.example['input']}<|end|><|assistant|>")["input_ids"]
        tokens = tiny.generate(oracle, ids, task.seed, **task.setting)
        reason = "eos" if tokens[-1] in (tiny.EOS, tiny.END) else "length"
        text = words.decode(tokens, skip_special_tokens=True).strip()
        ending = ("unknown", len(text.split())) if kind_of(backend) == "handler" else (reason, len(tokens))
        assert generation[:3] == (text, *ending)
    assert sum(backend.work.to_dict()[way] - before[way] for way in ("tree", "generate")) == len(tasks)


def test_generations_come_as_they_finish_and_a_run_can_be_dropped(backend):
    def made():
        return backend.work.tree + backend.work.generate

    tasks, before = tasks_for(backend, [f"question {n}" for n in range(6)]), made()
    running = backend.run(tasks)
    task, first = next(running)
    assert 0 < made() - before < len(tasks)
    running.close()
    assert dict(backend.run([task]))[task] == first


def test_keys_tell_apart_all_that_changes_the_text_and_nothing_else(backend):
    tasks = tasks_for(backend)
    keys = [backend.key(task) for task in tasks]
    assert len({*keys, backend.key(Task(tasks[2].example, tasks[2].setting, 8))}) == len(tasks) + 1
    renamed = [Task({**task.example, "id": 0, "references": ["x"]}, task.setting, task.seed) for task in tasks]
    assert [backend.key(task) for task in renamed] == keys


def test_its_description_survives_the_store(backend):
    record = json.loads(json.dumps(description_to_record(backend.describe())))
    assert json.loads(json.dumps(description_to_record(description_from_record(record)))) == record
    assert description_from_record(record).model == backend.identity
