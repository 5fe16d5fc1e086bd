"""From a request to its reply."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .candidates import SELECTORS, candidate_seeds
from .checkpoint import as_ids, check_fit
from .jobs import Job, first_constraint, first_new_position, guarded, run_generate, run_generate_batch
from .parameters import (
    AROUND_GENERATE,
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
from .replies import before_stop, opens_reasoning, special_tokens_in, split_reasoning, text_of_reasoner
from .requests import Request, parse_request

# What cancels a value of the model's generation config. A parameter that is not named here takes None.
NEUTRAL = {**OFF, **LIBRARY, "min_p": None, "min_length": None}
# What configs call the most positions. The first that a model has counts.
DECODER_LIMITS = ("max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len", "max_target_positions")
ENCODER_LIMITS = ("max_encoder_position_embeddings", "max_position_embeddings", "max_source_positions")


class Server:
    """A loaded model under a profile: from a request to jobs, and from their tokens to the reply."""

    def __init__(self, model: Any, tokenizer: Any, profile: Profile) -> None:
        check_fit(profile.replace(loader=None), model.config, tokenizer)
        self.model = model
        self.tokenizer = tokenizer
        self.profile = profile
        self.prompter = Prompter(tokenizer, profile)
        self.seq2seq = bool(model.config.is_encoder_decoder)
        decoder_positions, encoder_positions = position_limits(model)
        self.context = min(profile.context or math.inf, decoder_positions)
        self.encoder_context = min(profile.context or math.inf, encoder_positions)
        self.resolver = Resolver(profile, configured_parameters(model.generation_config), self.seq2seq)
        self.token_ids = self._token_ids()
        self._special_tokens = special_tokens_in(profile.think_tags, tokenizer)

    def __call__(self, data: Any) -> Any:
        """Answer one request. The inputs of a list run one by one, so that each gets the text it would get alone."""
        request = parse_request(data, self.profile)
        setting = self.resolver.setting(spell_out(request.changes, self.profile.temperature_samples))
        replies = [self._reply(job, setting, request) for job in self._jobs(request, setting)]
        if request.is_batch and self.profile.batch_key:
            return {self.profile.batch_key: replies}
        if request.is_batch or self.profile.reply_in_list:
            return replies
        return replies[0]

    def complete(self, given: Any, changes: Mapping[str, Any], seed: int | None = None) -> dict[str, Any]:
        """Generate for one input, and give all that `read` says of it."""
        setting = self.resolver.setting(spell_out(changes, self.profile.temperature_samples))
        job = self.job(self._prompt(given, setting), setting, seed)
        return self._answer(job, setting)

    def check_constraints(self, setting: Setting) -> None:
        """Refuse a schema or a thinking budget that cannot be applied with this tokenizer."""
        prompt = Prompt("", ())
        keywords = self._constraints(prompt, setting)
        keywords["eos_token_id"] = setting.get("eos_token_id", self.token_ids["eos_token_id"])
        first_constraint(Job(prompt, keywords), self.tokenizer, start=0)

    def prompt_budget(self, setting: Setting) -> float:
        """The most tokens that a prompt may have under this setting."""
        limit = self.profile.max_input_tokens
        if self.seq2seq:
            return min(limit or math.inf, self.encoder_context)
        if limit:
            return min(limit, self.context - 1)
        new_tokens = setting.get("max_new_tokens", 1)
        if new_tokens < self.context:
            return self.context - new_tokens
        return self.context // 2

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        """The call of `generate` for a prompt and a complete setting. Of several candidates, it makes one."""
        # `generate` fills gaps from the model's generation config, so whatever the setting lacks is switched off.
        keywords: Setting = {name: NEUTRAL.get(name) for name in self.resolver.configured}
        keywords |= {name: value for name, value in PLUMBING.items() if getattr(self.model.generation_config, name)}
        keywords |= self.token_ids
        keywords |= {name: value for name, value in setting.items() if name not in AROUND_GENERATE}
        keywords |= self._constraints(prompt, setting)
        for name in setting.keys() & {*TOKEN_IDS, "forced_bos_token_id", "forced_eos_token_id"}:
            self._check_ids(name, setting[name])
        start = first_new_position(self.model, len(prompt.ids))
        for new, total in SAME_LENGTH.items():
            if total in setting:
                keywords[new] = max(setting[total] - start, 0)
                keywords[total] = None
        if keywords["max_new_tokens"] < 1:
            raise ValueError(f"the prompt's {start} tokens fill max_length={setting['max_length']}; set max_new_tokens")
        if self.context == math.inf:  # nothing else bounds this model's time and memory
            self.profile.check_limit("tokens", max(len(prompt.ids), keywords["max_new_tokens"]))
        keywords["max_new_tokens"] = min(keywords["max_new_tokens"], self.context - start)
        if self.profile.stop and self.profile.think_tags:
            tags = self.profile.think_tags
            keywords["answer_stop"] = {
                "stops": self.profile.stop,
                "tags": tags,
                "opened": opens_reasoning(prompt.text, tags),
            }
        elif self.profile.stop:
            keywords["stop_strings"] = [*self.profile.stop, *(setting.get("stop_strings") or ())]
        if not setting["do_sample"]:
            seed = None
        return Job(prompt, keywords, seed)

    def read(self, job: Job, tokens: Sequence[int]) -> dict[str, Any]:
        """Everything that a reply can say about one generation. `answer` is the text that is scored."""
        profile = self.profile
        if profile.think_tags:
            opened = opens_reasoning(job.prompt.text, profile.think_tags)
            text, tagged = text_of_reasoner(tokens, self.tokenizer, profile.stop, profile.think_tags, opened)
        else:
            text = before_stop(self.tokenizer.decode(tokens, skip_special_tokens=True), profile.stop)
        full_text = job.prompt.text + text
        if profile.strip_output:
            text = text.strip()
            full_text = full_text.strip()
        values: dict[str, Any] = {"text": text, "think": "", "answer": text, "full_text": full_text}
        values |= {"new_tokens": len(tokens), "think_cut_off": False}
        if profile.think_tags:
            values |= split_reasoning(tagged, job.prompt.text, profile.think_tags, self._special_tokens)
        return values

    def _constraints(self, prompt: Prompt, setting: Setting) -> Setting:
        """The keywords that `first_constraint` reads. The schema is text, which keeps its order in a store key."""
        keywords: Setting = {}
        if setting.get("json_schema") is not None:
            keywords["json_schema"] = json.dumps(setting["json_schema"])
        budget = setting.get("thinking_budget")
        tags = self.profile.think_tags
        if tags and (keywords or budget is not None):
            keywords["reasoning"] = {
                "tags": tags,
                "opened": opens_reasoning(prompt.text, tags),
                "budget": budget,
                "message": "" if budget is None else self.profile.thinking_message,
            }
        return keywords

    def _token_ids(self) -> Setting:
        profile = self.profile
        eos = as_ids(profile.eos_token_id)
        if profile.eos_token_id is None and profile.use_generation_config:
            eos = as_ids(self.model.generation_config.eos_token_id)
        eos = eos or as_ids(self.tokenizer.eos_token_id)
        token_ids: Setting = {"eos_token_id": eos or None, "pad_token_id": None}
        pads = as_ids(profile.pad_token_id) + as_ids(self.tokenizer.pad_token_id) + eos
        if pads:
            token_ids["pad_token_id"] = pads[0]
        if profile.bos_token_id is not None:
            token_ids["bos_token_id"] = profile.bos_token_id
        return token_ids

    def _check_ids(self, name: str, value: Any) -> None:
        """On a GPU, an index out of range would break the device for every later request."""
        if value is None:
            return
        size = self.model.config.get_text_config(decoder=True).vocab_size
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int and 0 <= token < size for token in ids):
            raise ValueError(f"{name} must hold token ids from 0 to {size - 1}, got {value!r:.80}")

    def _prompt(self, given: Any, setting: Setting) -> Prompt:
        prompt = self.prompter(given, self.prompt_budget(setting))
        if prompt.shortened:
            log.warning("The input was shortened to fit a prompt of %d tokens.", len(prompt.ids))
        return prompt

    def _jobs(self, request: Request, setting: Setting) -> list[Job]:
        """A job for each input, if together they are within the limit on work."""
        width = setting["num_beams"]
        if setting.get("penalty_alpha") and not setting["do_sample"]:
            width = max(width, setting["top_k"])
            self.profile.check_limit("num_beams", width, "top_k, under penalty_alpha")
        jobs: list[Job] = []
        tokens = 0
        for given in request.inputs:
            prompt = self._prompt(given, setting)
            job = self.job(prompt, self._clamp_length(setting, request.changes, prompt), request.seed)
            jobs.append(job)
            tokens += len(prompt.ids) + job.keywords["max_new_tokens"]
            # Counting the later inputs' new tokens already refuses a large request before all of it is tokenised.
            to_come = (len(request.inputs) - len(jobs)) * job.keywords["max_new_tokens"]
            work = width * setting.get("candidates", 1) * (tokens + to_come)
            self.profile.check_limit("work", work, "inputs × num_beams × candidates × prompt and max_new_tokens")
        return jobs

    def _clamp_length(self, setting: Setting, changes: Setting, prompt: Prompt) -> Setting:
        """A clamp on max_new_tokens also holds for a request that sets max_length, and the other way round."""
        start = first_new_position(self.model, len(prompt.ids))
        for new, total in SAME_LENGTH.items():
            for clamped, requested, offset in ((new, total, 0), (total, new, start)):
                _, high = self.profile.clamps.get(clamped, (None, None))
                if requested not in changes or high is None:
                    continue
                new_tokens = setting[new] if new in setting else setting[total] - start
                if new_tokens > high - offset:
                    setting = overlay(setting, {new: max(int(high) - offset, 1)})
        return setting

    def _reply(self, job: Job, setting: Setting, request: Request) -> dict[str, Any]:
        values = self._answer_request(job, setting, request.changes)
        values["requested_new_tokens"] = request.new_tokens
        if request.new_tokens is None:
            values["requested_new_tokens"] = self.resolver.defaults.get("max_new_tokens")
        shown = {key: name for key, name in self.profile.reply.items() if name != "full_text" or request.full_text}
        return {key: values[name] for key, name in shown.items()}

    def _answer_request(self, job: Job, setting: Setting, changes: Setting) -> dict[str, Any]:
        """A failure under parameters that the request set is the request's fault, and becomes a ValueError."""
        if not changes:
            return self._answer(job, setting)
        try:
            return self._answer(guarded(job), setting)
        except (FloatingPointError, MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:  # transformers raises every kind for values that it cannot use
            named = ", ".join(f"{name}={value!r:.80}" for name, value in changes.items())
            raise ValueError(f"cannot generate with {named}: {error!s:.500}") from error

    def _answer(self, job: Job, setting: Setting) -> dict[str, Any]:
        """What `read` says of the job's generation, or of the chosen one among its candidates."""
        count = setting.get("candidates", 1)
        if count == 1:
            return self.read(job, run_generate(self.model, self.tokenizer, job))
        if job.seed is None:
            outputs = run_generate_batch(self.model, self.tokenizer, job, count)
        else:  # the rows of a batch share one random stream
            jobs = [job._replace(seed=seed) for seed in candidate_seeds(job.seed, count)]
            outputs = [run_generate(self.model, self.tokenizer, each) for each in jobs]
        candidates = [self.read(job, tokens) for tokens in outputs]
        answers = [None if each["think_cut_off"] else each["answer"] for each in candidates]
        return candidates[SELECTORS[setting["select"]](answers).number]


def position_limits(model: Any) -> tuple[float, float]:
    """The most positions that the model's decoder takes, and the most that its encoder does."""
    config = model.config
    decoder = _first_limit([config.get_text_config(decoder=True), config], DECODER_LIMITS)
    if not config.is_encoder_decoder:
        return decoder, math.inf
    own_config = getattr(config, "encoder", config)
    encoder = _first_limit([getattr(own_config, "text_config", own_config)], ENCODER_LIMITS)
    positions = getattr(getattr(model.get_encoder(), "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    if padding is not None:  # RoBERTa counts positions from after it
        encoder -= padding + 1
    return decoder, encoder


def _first_limit(configs: Sequence[Any], names: Sequence[str]) -> float:
    limits = (getattr(config, name, None) for name in names for config in configs)
    return next(filter(None, limits), math.inf)
