"""Passing over a bad value whose way of decoding is locked out, or has to be asked for and was not."""

from typing import Any

from ..core import PARTS, TRUTH, EndpointHandler, Setting, log


class Leniency(EndpointHandler):
    serves = {"locked", "temperature_samples"}

    def sent(self, data: dict[str, Any]) -> Setting:
        sent = super().sent(data)
        locked = self.profile.get("locked", {})
        asked = locked.get("do_sample", sent.get("do_sample", self.profile["defaults"]["do_sample"]))
        is_greedy = TRUTH.get(str(asked).lower()) is False
        is_off = {
            "sampling": is_greedy and ("do_sample" in locked or not self.profile.get("temperature_samples", True)),
            "beams": locked.get("num_beams") == 1,
            "greedy": False,
        }
        for name, needs in self.facts["needs"].items():
            if is_off[needs] and sent.get(name) is not None and name in self.facts["rules"]:
                try:
                    self.checked(name, sent[name])
                except ValueError as error:
                    log.warning("Ignored a parameter that this request does not use: %s.", error)
                    del sent[name]
        return sent


PARTS.append(Leniency)
