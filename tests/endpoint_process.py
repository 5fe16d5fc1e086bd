"""Acts as the inference toolkit does: reads {folder: requests} on stdin, and prints each folder's replies."""

import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import transformers

sys.modules["grugkit"] = None  # importing it now raises
sys.dont_write_bytecode = True
replies = []
for folder, requests in json.load(sys.stdin).items():
    spec = importlib.util.spec_from_file_location("handler", f"{folder}/handler.py")
    module = sys.modules["handler"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with ThreadPoolExecutor(1) as worker:
        replies.append(list(worker.map(module.EndpointHandler(folder), requests)))
print(json.dumps({"transformers": transformers.__version__, "replies": replies}))
