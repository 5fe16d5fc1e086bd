"""Acts as the inference toolkit does. Each line on stdin is {folder: requests}, and gets a line with the replies.

With {"requests": ..., "seeds": ...} in their place, each is seeded in turn; without seeds, two run at once.
With {"script": ..., "arguments": ...}, that script runs on the folder, and the reply is its `RESULT`.
Each line is served by a fork, which starts clean without the seconds that importing takes.
"""

import importlib.util
import itertools
import json
import multiprocessing
import runpy
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
import transformers
import transformers.models.llama.modeling_llama
import transformers.pipelines


def serve(folder, requests):
    if "script" in requests:
        sys.argv[1:] = [folder, *requests["arguments"]]
        return runpy.run_path(requests["script"])["RESULT"]
    spec = importlib.util.spec_from_file_location("handler", f"{folder}/handler.py")
    module = sys.modules["handler"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    handler = module.EndpointHandler(folder)
    job = requests if isinstance(requests, dict) else {"requests": requests}

    def answer(request, seed):
        if seed is not None:
            torch.manual_seed(seed)
        return handler(request)

    with ThreadPoolExecutor(2 if job.get("seeds") == [] else 1) as workers:
        return list(workers.map(answer, job["requests"], job.get("seeds") or itertools.repeat(None)))


sys.modules["grugkit"] = None  # importing it now raises
sys.dont_write_bytecode = True
caller, sys.stdout = sys.stdout, sys.stderr  # a handler may print
for line in sys.stdin:
    jobs = json.loads(line)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            found = {"transformers": transformers.__version__, "replies": list(fork.map(serve, jobs, jobs.values()))}
    except Exception:
        found = {"error": traceback.format_exc()}
    print(json.dumps(found), file=caller, flush=True)
