"""Conversations, and prompts that a chat template renders."""

from typing import Any

from ..core import PARTS, EndpointHandler, Prompt, require


class Chat(EndpointHandler):
    serves = {"a chat template", "chat_template", "chat_options"}

    def read_input(self, given: Any) -> dict[str, Any]:
        if isinstance(given, list):
            given = {"messages": given}
        if not (self.facts["chats"] and isinstance(given, dict) and given.get("messages")):
            return super().read_input(given)
        require(isinstance(given["messages"], list), "messages must be a list")
        messages = [as_text_message(message) for message in given["messages"]]
        self.check_limit("input_chars", sum(len(message.get("content") or "") for message in messages))
        return super().read_input({**given, "input": "", "messages": None}) | {"messages": messages}

    def is_chat(self, input: dict[str, Any]) -> bool:
        return "messages" in input or (self.facts["chats"] and self.profile.get("chat") is not False)

    def compose(self, input: dict[str, Any]) -> Any:
        if not self.is_chat(input):
            return super().compose(input)
        turns = self.turns(input)
        system = []
        while turns and turns[0]["role"] == "system":
            system.append(turns.pop(0))
        if not system and self.profile.get("system") is not None:
            system.append({"role": "system", "content": self.profile["system"]})
        return [*system, *input.get("before", ()), *turns]

    def turns(self, input: dict[str, Any]) -> list[dict[str, Any]]:
        """In a conversation, the template applies to the last turn of the user."""
        if "messages" not in input:
            return [{"role": "user", "content": self.fill(input["fields"])}]
        turns = [dict(message) for message in input["messages"]]
        questions = [turn for turn in turns if turn["role"] == "user"]
        if questions:
            questions[-1]["content"] = self.fill(input["fields"] | {"input": questions[-1].get("content") or ""})
        return turns

    def render(self, input: dict[str, Any], room: int) -> Prompt:
        if not self.is_chat(input):
            return super().render(input, room)
        turns = self.compose(input)
        try:
            text = self.chat_text(turns, input.get("tools"))
        except Exception as error:  # a template can raise any kind
            problem = f"the chat template cannot render these messages or tools: {error!r:.300}."
            if turns[0]["role"] == "system":
                problem += " If it takes no system turn, use profile.replace(system=None, template='Be brief. {input}')"
            raise ValueError(problem) from None
        return self.encode(text, add_special_tokens=False)

    def chat_text(self, turns: list[dict[str, Any]], tools: Any) -> str:
        options = {"chat_template": self.profile.get("chat_template"), **self.profile.get("chat_options", {})}
        return self.tokenizer.apply_chat_template(turns, tools, add_generation_prompt=True, tokenize=False, **options)


def as_text_message(message: Any) -> dict[str, Any]:
    """OpenAI's clients may send a message's content as a list of parts."""
    problem = f'messages must look like [{{"role": "user", "content": "Hi"}}], got {message!r:.80}'
    require(isinstance(message, dict) and isinstance(message.get("role"), str), problem)
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    require("content" in message and isinstance(content, list | None), problem)
    is_text = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content or ())
    require(is_text, "a message's content must be text; images and other media are not served")
    return {**message, "content": "".join(part["text"] for part in content or ())}


PARTS.append(Chat)
