"""Acts as the inference toolkit does: reads {folder: requests} on stdin, and prints each folder's replies.

With {"requests": ..., "seeds": ...} in their place, each is seeded in turn; without seeds, two run at once.
"""

import importlib.util
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

sys.modules["grugkit"] = None  # importing it now raises
sys.dont_write_bytecode = True
replies = []
for folder, requests in json.load(sys.stdin).items():
    spec = importlib.util.spec_from_file_location("handler", f"{folder}/handler.py")
    module = sys.modules["handler"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    handler, job = module.EndpointHandler(folder), requests if isinstance(requests, dict) else {"requests": requests}

    def answer(request, seed, handler=handler):
        if seed is not None:
            torch.manual_seed(seed)
        return handler(request)

    with ThreadPoolExecutor(2 if job.get("seeds") == [] else 1) as workers:
        replies.append(list(workers.map(answer, job["requests"], job.get("seeds") or itertools.repeat(None))))
print(json.dumps({"transformers": transformers.__version__, "replies": replies}))
