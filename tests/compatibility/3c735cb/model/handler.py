from transformers import AutoModelForCausalLM, AutoTokenizer


class EndpointHandler:
    def __init__(self, path):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModelForCausalLM.from_pretrained(path)

    def __call__(self, data):
        inputs = self.tokenizer(data["inputs"], return_tensors="pt")
        output = self.model.generate(**inputs, **{"max_new_tokens": 6, **data.get("parameters", {})})
        return [{"generated_text": self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])}]
