"""From a request to its reply."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .checkpoint import as_ids, check_fit
from .jobs import Job, guarded, run_generate
from .parameters import (
    LIBRARY,
    OFF,
    PLUMBING,
    SAME_LENGTH,
    TOKEN_IDS,
    Setting,
    configured_parameters,
    log,
    overlay,
    spell_out,
)
from .profile import Profile, Resolver
from .prompts import Prompt, Prompter
from .requests import Request, parse_request


class Server:
    """A loaded model under a profile: from a request to jobs, and from their tokens to the reply."""

    def __init__(self, model: Any, tokenizer: Any, profile: Profile) -> None:
        check_fit(profile.replace(loader=None), model.config, tokenizer)
        self.model, self.tokenizer, self.profile = model, tokenizer, profile
        self.prompter = Prompter(tokenizer, profile)
        self.seq2seq = bool(model.config.is_encoder_decoder)
        positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self.context = min(profile.context or math.inf, positions or math.inf)
        self.resolver = Resolver(profile, configured_parameters(model.generation_config), self.seq2seq)
        self.token_ids = self._token_ids()
        self._special = _special_tokens(tokenizer, profile.think_tags)

    def _token_ids(self) -> Setting:
        profile, tokenizer, config = self.profile, self.tokenizer, self.model.generation_config
        eos = as_ids(profile.eos_token_id)
        if profile.eos_token_id is None and profile.use_generation_config:
            eos = as_ids(config.eos_token_id)
        eos = eos or as_ids(tokenizer.eos_token_id)
        pads = as_ids(profile.pad_token_id) + as_ids(tokenizer.pad_token_id) + eos
        bos = {} if profile.bos_token_id is None else {"bos_token_id": profile.bos_token_id}
        return {"eos_token_id": eos or None, "pad_token_id": pads[0] if pads else None, **bos}

    def prompt_budget(self, setting: Setting) -> float:
        limit, new = self.profile.max_input_tokens, setting.get("max_new_tokens", 1)
        if self.seq2seq:
            return min(limit or math.inf, self.context)
        if limit:
            return min(limit, self.context - 1)
        return self.context - new if new < self.context else self.context // 2

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        # `generate` fills gaps from the model's generation config, so whatever the setting lacks is switched off.
        off = {**OFF, **LIBRARY, "min_p": None, "min_length": None}
        keywords: Setting = {name: off.get(name) for name in self.resolver.configured}
        keywords.update(
            {name: value for name, value in PLUMBING.items() if getattr(self.model.generation_config, name)}
        )
        keywords.update({**self.token_ids, **setting})
        for name in setting.keys() & {*TOKEN_IDS, "forced_bos_token_id", "forced_eos_token_id"}:
            self._check_ids(name, setting[name])
        start = 1 if self.seq2seq else len(prompt.ids)
        for new, total in SAME_LENGTH.items():
            if total in setting:
                keywords.update({new: max(setting[total] - start, 0), total: None})
        if keywords["max_new_tokens"] < 1:
            raise ValueError(f"the prompt's {start} tokens fill max_length={setting['max_length']}; set max_new_tokens")
        if self.context == math.inf:  # nothing else bounds this model's time and memory
            self.profile.check_limit("tokens", max(len(prompt.ids), keywords["max_new_tokens"]))
        keywords["max_new_tokens"] = min(keywords["max_new_tokens"], self.context - start)
        if self.profile.stop:
            keywords["stop_strings"] = [*self.profile.stop, *(setting.get("stop_strings") or ())]
        return Job(prompt, keywords, seed if setting["do_sample"] else None)

    def _check_ids(self, name: str, value: Any) -> None:
        """On a GPU, an index out of range would break the device for every later request."""
        size = self.model.config.get_text_config(decoder=True).vocab_size
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int and 0 <= token < size for token in ids):
            raise ValueError(f"{name} must hold token ids from 0 to {size - 1}, got {value!r:.80}")

    def read(self, job: Job, tokens: Sequence[int]) -> dict[str, Any]:
        """Everything that a reply can say about one generation. `answer` is the text that is scored."""
        profile = self.profile
        text = self._decode(tokens, skip_special_tokens=True)
        full_text = job.prompt.text + text
        if profile.strip_output:
            text, full_text = text.strip(), full_text.strip()
        think, answer, unfinished = self._split(job, tokens, text) if profile.think_tags else ("", text, False)
        values = {"text": text, "think": think, "answer": answer, "full_text": full_text}
        return {**values, "new_tokens": len(tokens), "think_cut_off": unfinished}

    def _decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        text = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        for stop in self.profile.stop:
            text = text.partition(stop)[0]
        return text

    def _split(self, job: Job, tokens: Sequence[int], text: str) -> tuple[str, str, bool]:
        """The reasoning, the answer, and whether the reasoning was cut off."""
        opening, closing = self.profile.think_tags
        text = self._decode(tokens, skip_special_tokens=False) if self._special else text
        think, closed, answer = text.partition(closing)
        unfinished = not closed and (opening in text or job.prompt.text.rstrip().endswith(opening.rstrip()))
        if not closed and not unfinished:
            think, answer = "", text
        halves = [half.replace(opening, "") for half in (think, answer)]
        think, answer = (self._special.sub("", half) if self._special else half for half in halves)
        return think.strip(), answer.strip(), unfinished

    def complete(self, given: Any, changes: Mapping[str, Any], seed: int | None = None) -> dict[str, Any]:
        setting = self.resolver.setting(spell_out(changes, self.profile.temperature_samples))
        job = self.job(self._prompt(given, setting), setting, seed)
        return self.read(job, run_generate(self.model, self.tokenizer, job))

    def _prompt(self, given: Any, setting: Setting) -> Prompt:
        prompt = self.prompter(given, self.prompt_budget(setting))
        if prompt.shortened:
            log.warning("The input was shortened to fit a prompt of %d tokens.", len(prompt.ids))
        return prompt

    def _jobs(self, request: Request) -> list[Job]:
        """A job for each input, if the whole of them is within the limit."""
        profile, count = self.profile, len(request.inputs)
        setting = self.resolver.setting(spell_out(request.changes, profile.temperature_samples))
        width = setting["num_beams"]
        if setting.get("penalty_alpha") and not setting["do_sample"]:
            width = max(width, setting["top_k"])
            profile.check_limit("num_beams", width, "top_k, under penalty_alpha")
        jobs: list[Job] = []
        tokens = 0
        for given in request.inputs:
            prompt = self._prompt(given, setting)
            jobs.append(self.job(prompt, self._clamped(setting, request.changes, prompt), request.seed))
            tokens += len(prompt.ids) + (new := jobs[-1].keywords["max_new_tokens"])
            still = (count - len(jobs)) * new  # so that no more is tokenised than it takes to know
            profile.check_limit("work", width * (tokens + still), "inputs × num_beams × prompt and max_new_tokens")
        return jobs

    def _clamped(self, setting: Setting, changes: Setting, prompt: Prompt) -> Setting:
        """A clamp on a length holds under the length's other name too."""
        start = 1 if self.seq2seq else len(prompt.ids)
        for new, total in SAME_LENGTH.items():
            for name, other, shift in ((new, total, 0), (total, new, start)):
                high = self.profile.clamps.get(name, (None, None))[1]
                if other in changes and high is not None:
                    asked = setting[new] if new in setting else setting[total] - start
                    if asked > high - shift:
                        setting = overlay(setting, {new: max(int(high) - shift, 1)})
        return setting

    def _run(self, job: Job, changes: Setting) -> tuple[int, ...]:
        try:
            return run_generate(self.model, self.tokenizer, guarded(job) if changes else job)
        except Exception as error:  # transformers raises every kind for values that it cannot use
            if not changes or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
                raise
            named = ", ".join(f"{name}={value!r:.80}" for name, value in changes.items())
            raise ValueError(f"cannot generate with {named}: {error!s:.500}") from error

    def __call__(self, data: Any) -> Any:
        """Answer one request. The inputs of a list run one by one, so that each gets the text it would get alone."""
        profile, request = self.profile, parse_request(data, self.profile)
        asked = self.resolver.defaults.get("max_new_tokens") if request.new_tokens is None else request.new_tokens
        replies = []
        for job in self._jobs(request):
            values = self.read(job, self._run(job, request.changes))
            values["requested_new_tokens"] = asked
            replies.append({k: values[v] for k, v in profile.reply.items() if v != "full_text" or request.full_text})
        if request.is_batch and profile.batch_key:
            return {profile.batch_key: replies}
        return replies if request.is_batch or profile.reply_in_list else replies[0]


def _special_tokens(tokenizer: Any, tags: Sequence[str]) -> re.Pattern[str] | None:
    """Matches any special token, if a tag holds one: decoding would drop the tag along with them."""
    added = tokenizer.added_tokens_decoder.values() if tags else ()
    special = sorted((token.content for token in added if token.special), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, special))) if any(s in tag for s in special for tag in tags) else None
