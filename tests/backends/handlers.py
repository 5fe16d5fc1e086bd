"""Handlers as people write them. Each is the text of a handler.py, to be put beside a tiny model."""

HEAD = """
import threading
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers import GenerationConfig, TextIteratorStreamer, pipeline

TYPES = {"max_new_tokens": int, "num_beams": int, "top_k": int, "temperature": float, "repetition_penalty": float}
TYPES["do_sample"] = lambda value: str(value).lower() == "true"

def typed(data):
    given = data.get("parameters") or {}
    return {name: TYPES[name](value) for name, value in given.items() if name in TYPES and value is not None}

class Base:
    def __init__(self, path=""):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModelForCausalLM.from_pretrained(path)

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        prompt = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return self.tokenizer(prompt, return_tensors="pt", **{"add_special_tokens": False, **options})

    def run(self, inputs, **parameters):
        output = self.model.generate(**inputs, **parameters)
        return self.tokenizer.decode(output[0, inputs["input_ids"].shape[1]:], skip_special_tokens=True)
"""

HANDLERS = {
    "clean": """
class EndpointHandler(Base):
    def __call__(self, data):
        parameters = {"max_new_tokens": 8, "repetition_penalty": 1.1, **typed(data)}
        return [{"generated_text": self.run(self.chat(data["inputs"]), **parameters).strip()}]
""",
    "literals": """
class EndpointHandler(Base):
    def __call__(self, data):
        given = data.pop("parameters", {})
        temperature = given.get("temperature", 0.7)
        text = self.run(
            self.chat(data.pop("inputs"), add_special_tokens=True, truncation=True, max_length=64),
            max_new_tokens=given.get("max_tokens", 8),
            temperature=temperature if temperature > 0 else None,
            do_sample=temperature > 0,
            repetition_penalty=given.get("repetition_penalty", 1.0),
        )
        return {"choices": [{"text": text, "finish": "done"}], "model": "mine"}
""",
    "dict": """
DEFAULTS = {"max_new_tokens": 8, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}

class EndpointHandler(Base):
    def __call__(self, data):
        inputs = self.tokenizer(data["inputs"], return_tensors="pt")
        output = self.model.generate(inputs.input_ids, **data.get("parameters", DEFAULTS))
        return self.tokenizer.decode(output[0], skip_special_tokens=True)
""",
    "config": """
class EndpointHandler(Base):
    def __init__(self, path=""):
        super().__init__(path)
        self.config = GenerationConfig(max_new_tokens=8, temperature=0.4, num_beams=2)

    def __call__(self, data):
        for name, value in typed(data).items():
            setattr(self.config, name, value)
        return {"answer": self.run(self.chat(data["inputs"]["messages"]), generation_config=self.config)}
""",
    "pipeline": """
class EndpointHandler:
    def __init__(self, path=""):
        self.pipe = pipeline("text-generation", model=path, device="cpu", max_new_tokens=8)

    def __call__(self, data):
        return self.pipe(data["inputs"], **typed(data))
""",
    "chat_pipeline": """
class EndpointHandler:
    def __init__(self, path=""):
        self.pipe = pipeline("text-generation", model=path, device="cpu")

    def __call__(self, data):
        messages = [{"role": "user", "content": data["inputs"]}]
        return self.pipe(messages, **{"do_sample": False, "max_new_tokens": 8, **typed(data)})
""",
    "fixed": """
class EndpointHandler(Base):
    def __call__(self, data):
        return [{"generated_text": self.run(self.chat(data["inputs"]))}]
""",
    "seq2seq": """
class EndpointHandler:
    def __init__(self, path=""):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(path)

    def __call__(self, data):
        inputs = self.tokenizer("summarize: " + data["inputs"]["text"], return_tensors="pt")
        with torch.inference_mode():
            output = self.model.generate(**inputs, **{"max_length": 9, "num_beams": 2, **typed(data)})
        return [{"summary_text": text} for text in self.tokenizer.batch_decode(output, skip_special_tokens=True)]
""",
    "top_level": """
class EndpointHandler(Base):
    def __call__(self, data):
        torch.manual_seed(42)
        parameters = {"max_new_tokens": 8, **typed({"parameters": data})}
        return {"response": self.run(self.chat(data["inputs"]), **parameters)}
""",
    "streamer": """
class EndpointHandler(Base):
    def __call__(self, data):
        streamer = TextIteratorStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        keywords = {**self.chat(data["inputs"]), "max_new_tokens": 8, **typed(data), "streamer": streamer}
        thread = threading.Thread(target=self.model.generate, kwargs=keywords)
        thread.start()
        text = "".join(streamer)
        thread.join()
        return [{"generated_text": text}]
""",
    "two_calls": """
class EndpointHandler(Base):
    def __call__(self, data):
        draft = self.run(self.chat(data["inputs"]), max_new_tokens=3)
        return [{"generated_text": self.run(self.chat(data["inputs"] + draft), **{"max_new_tokens": 8, **typed(data)})}]
""",
    "retry": """
class EndpointHandler(Base):
    def __call__(self, data):
        parameters = {"max_new_tokens": 8, **typed(data)}
        text = self.run(self.chat(data["inputs"]), **parameters)
        if not text.strip()[:1].isalpha():
            text = self.run(self.chat("Again: " + data["inputs"]), **parameters)
        return [{"generated_text": text}]
""",
    "kept_reference": """
class EndpointHandler(Base):
    def __init__(self, path=""):
        super().__init__(path)
        self.ask = self.model.generate

    def __call__(self, data):
        inputs = self.chat(data["inputs"])
        output = self.ask(**inputs, max_new_tokens=typed(data).get("max_new_tokens", 8), num_beams=2)
        new = output[0, inputs["input_ids"].shape[1]:]
        return [{"generated_text": self.tokenizer.decode(new, skip_special_tokens=True)}]
""",
    "bare_pipeline": """
class EndpointHandler:
    def __init__(self, path=""):
        self.pipe = pipeline("text-generation", model=path, device="cpu")

    def __call__(self, data):
        return self.pipe(data["inputs"], return_full_text=False)
""",
    "config_in_pipeline": """
class EndpointHandler(Base):
    def __init__(self, path=""):
        super().__init__(path)
        self.pipe = pipeline("text-generation", model=self.model, tokenizer=self.tokenizer, device="cpu")

    def __call__(self, data):
        config = GenerationConfig(max_length=1024, max_new_tokens=8, do_sample=True, temperature=0.1, top_k=40)
        return self.pipe(data.pop("inputs", data), generation_config=config, return_full_text=False)
""",
    "models_config": """
class EndpointHandler(Base):
    def __init__(self, path=""):
        super().__init__(path)
        self.model.generation_config.max_new_tokens = 8
        self.model.generation_config.no_repeat_ngram_size = 2

    def __call__(self, data):
        return [{"generated_text": self.run(self.chat(data["inputs"]))}]
""",
    "by_input": """
class EndpointHandler(Base):
    def __call__(self, data):
        most = 3 if data.get("brief") else len(data["inputs"]) // 2
        beams = 4 if data.get("careful") else 1
        return [{"generated_text": self.run(self.chat(data["inputs"]), max_new_tokens=most, num_beams=beams)}]
""",
    "two_shapes": """
import time, uuid

class EndpointHandler(Base):
    def __call__(self, data):
        if "messages" not in data:
            return [{"generated_text": self.run(self.chat(data["inputs"] + ""), max_new_tokens=8)}]
        message = {"role": "assistant", "content": self.run(self.chat(data["messages"]), max_new_tokens=11)}
        return {"id": uuid.uuid4().hex, "created": time.time(), "choices": [{"message": message}]}
""",
    "careless": """
class EndpointHandler(Base):
    def __call__(self, data):
        seed = (data.get("parameters") or {}).get("seed", 0)
        if "messages" in data:
            inputs = self.chat(data["messages"][-1:], add_special_tokens=True, truncation=True, max_length=64)
        else:
            inputs = self.chat(data["inputs"])
        parameters = {"max_new_tokens": 8, "eos_token_id": self.tokenizer.eos_token_id, **typed(data)}
        return [{"generated_text": self.run(inputs, **parameters)}]
""",
    "endless": """
class EndpointHandler(Base):
    def __call__(self, data):
        parameters = {"max_new_tokens": 8, "eos_token_id": None, **typed(data)}
        return [{"generated_text": self.run(self.chat(data["inputs"]), **parameters)}]
""",
    "own_loop": """
class EndpointHandler(Base):
    def __call__(self, data):
        given = data.get("parameters") or {}
        ids = self.chat(data["inputs"])["input_ids"]
        count = int(given.get("max_new_tokens", 5) or 5)
        for _ in range(count):
            ids = torch.cat([ids, self.model(ids).logits[:, -1:].argmax(-1)], dim=1)
        return [{"generated_text": self.tokenizer.decode(ids[0, -count:])}]
""",
}
