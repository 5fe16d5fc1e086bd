"""Requests in other forms, such as OpenAI's: messages and parameters beside `inputs`, and under other names."""

from typing import Any

from ..core import PARTS, EndpointHandler, Setting, require


class RequestForms(EndpointHandler):
    serves = {"accepts", "top_level", "input_alias", "aliases"}

    def inputs(self, data: dict[str, Any]) -> tuple[list[Any], bool]:
        accepts = self.profile.get("accepts", ["text", "messages"])
        given = data.get("inputs")
        beside = beside_inputs(data)
        is_aliased = self.profile.get("input_alias") in beside and isinstance(given, dict | None)
        is_usable = is_conversation(given) or (isinstance(given, str) and given and "text" in accepts)
        if is_aliased:
            given = beside[self.profile["input_alias"]]
        elif "messages" in self.profile.get("top_level", []) and "messages" in beside and not is_usable:
            given = {"messages": beside["messages"], "tools": beside.get("tools")}
        inputs, is_list = super().inputs({"inputs": given})
        kinds = {"messages" if is_conversation(each) else "text" for each in inputs}
        problem = f"the request needs {' or '.join(accepts)} as its inputs, as in {self.facts['request']}"
        require(kinds.issubset(accepts), problem)
        return inputs, is_list or is_aliased

    def sent(self, data: dict[str, Any]) -> Setting:
        """Of two names for one parameter, the alias wins beside `inputs`, and the usual name in `parameters`."""
        beside = beside_inputs(data)
        top_level = {name: beside.get(name) for name in self.profile.get("top_level", []) if name != "messages"}
        return self.renamed(top_level, alias_wins=True) | self.renamed(super().sent(data), alias_wins=False)

    def renamed(self, given: Setting, alias_wins: bool) -> Setting:
        aliases = self.profile.get("aliases", {})
        values = {}
        for name in sorted(given, key=lambda name: (name in aliases) == alias_wins):
            target = aliases.get(name, name)
            # Clients that know the length by another name also send 0 for "no preference".
            is_unset = target == "max_new_tokens" and target in aliases.values() and given[name] in (0, "0")
            if given[name] is not None and not is_unset:
                values[target] = given[name]
        return values


def beside_inputs(data: dict[str, Any]) -> dict[str, Any]:
    """What may stand beside `inputs` may also stand inside it."""
    items = list(data.items())
    if isinstance(data.get("inputs"), dict):
        items += data["inputs"].items()
    return {key: value for key, value in items if value not in (None, [])}


def is_conversation(given: Any) -> bool:
    if isinstance(given, list):
        return any(isinstance(item, dict) and "role" in item for item in given)
    return isinstance(given, dict) and bool(given.get("messages"))


PARTS.append(RequestForms)
