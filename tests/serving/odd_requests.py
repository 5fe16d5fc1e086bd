"""Sends odd requests to the export in a folder, under caps on memory and processor time: FOLDER COUNT|huge."""

import logging
import random
import resource
import sys
import warnings
from collections import Counter

import psutil
import transformers

sys.path.insert(0, sys.argv[1])
import handler

logging.disable()
warnings.simplefilter("ignore")
USER = [{"role": "user", "content": "Hi"}]
NAMES = sorted({*vars(transformers.GenerationConfig()), "stop", "seed", "max_cache_len", "custom_generate", "streamer"})
TAKEN = sorted({*handler.RANGES, *handler.feature("more_parameters").RANGES, "stop", "select"})
TAKEN += sorted(handler.feature("rare_parameters").RARE & handler.OF_GENERATE)
VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 0.5, 1.5, 1e-45, 1e38, 10**9, 10**30, float("nan"), float("inf")),
    *("", "x", "2", "0.7", "true", "static", "quantized", "high", "\ud83d", "[[1]]"),
    *([], [1], [[1]], [[1, 2], [3]], [10**6], [[-1]], [[[9], 1e39]], [1, 1e300], ["a", 1], [None], {}, {"a": 1}),
]
INPUTS = ["Hi", "Hi", "Hi", ["a", "b"], USER, {"messages": USER, "tools": [{"a": 1}]}]
ODD_INPUTS = [*VALUES, *({"messages": [{"role": "user", "content": value}], "tools": value} for value in VALUES)]
FIXED = [{"inputs": "Hello"}, {"inputs": "Hello", "parameters": {"temperature": 2, "seed": 1}}]
HUGE = [
    {"inputs": ["x"] * 256, "parameters": {"num_beams": 64, "max_new_tokens": 2000}},
    {"inputs": ["x"] * 256, "parameters": {"num_beams": 64, "max_length": 2000}},
    {"inputs": ["x" * 1500] * 256, "parameters": {"num_beams": 64}},
    {"inputs": "x", "parameters": {"stop_strings": [f"s{n}" for n in range(20_000)]}},
    {"inputs": "x", "parameters": {"stop": "a" * 1_000_000}},
    {"inputs": "x", "parameters": {"bad_words_ids": [[1, 2]] * 1_000_000}},
    {"inputs": "x", "parameters": {"encoder_no_repeat_ngram_size": 10**10}},
    {"inputs": "x", "parameters": {"penalty_alpha": 0.5, "top_k": 10**6}},
    {"inputs": ["x" * 1_000_000] * 9},
]


def odd(count):
    rng = random.Random(0)
    for _ in range(count):
        names = TAKEN if rng.random() < 0.7 else NAMES  # any other is refused at once
        values = VALUES if rng.random() < 0.7 else [0, 1, 2, 0.5]  # which more parameters take
        parameters = {name: rng.choice(values) for name in rng.sample(names, rng.choice([1, 1, 1, 2, 2, 4]))}
        parameters |= rng.choice([{}, {}, {"do_sample": True}, {"num_beams": 2}])
        yield {"inputs": rng.choice(INPUTS if rng.random() < 0.85 else ODD_INPUTS), "parameters": parameters}


endpoint, huge, counts = handler.EndpointHandler(sys.argv[1]), sys.argv[2] == "huge", Counter()
before = [endpoint(request) for request in FIXED]
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + (20 if huge else 600),) * 2)
if huge:
    hook = endpoint.model.register_forward_pre_hook(lambda *_: sys.exit("the model ran"))
for request in HUGE if huge else odd(int(sys.argv[2])):
    try:
        assert all(isinstance(reply["generated_text"], str) for reply in endpoint(request))
        counts["replies"] += 1
    except ValueError as error:
        causes = (
            ["over the limit", "must be a whole"]
            if huge
            else [*request["parameters"], "limits.ngram", "input", "message", "tools"]
        )
        assert any(cause in str(error) for cause in causes) and "allocate" not in str(error), (request, error)
        str(error).encode()
        counts["errors"] += 1
if huge:
    hook.remove()
assert [endpoint(request) for request in FIXED] == before
RESULT = {**counts, "transformers": transformers.__version__}
