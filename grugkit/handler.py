"""All that an exported `handler.py` holds, under one name. The code is in `serving/`."""

from .serving.checkpoint import (
    IS_VERSION_4,
    MODEL_MARKERS,
    TOKEN_VARIABLES,
    WEIGHT_FILES,
    Checkpoint,
    Place,
    as_ids,
    check_fit,
    choose_device,
    choose_loader,
    find_place,
    find_weights,
    holds_model,
    hub_token,
)
from .serving.endpoint import EndpointHandler
from .serving.jobs import Job, run_generate, seeded, stop_criteria
from .serving.parameters import (
    BEAMS_ONLY,
    LIBRARY,
    NUMBERS,
    OFF,
    PARAMETERS,
    PLUMBING,
    POSITIVE,
    SAME_LENGTH,
    SAMPLING_ONLY,
    SWITCHES,
    TOKEN_IDS,
    TRUTH,
    Bounds,
    Setting,
    coerce,
    configured_parameters,
    is_active,
    log,
    overlay,
    spell_out,
)
from .serving.penalties import PENALTIES, penalised
from .serving.precision import choose_dtype
from .serving.profile import (
    CONFIG_NAME,
    FIELD,
    FORMAT_VERSION,
    LIMITS,
    REPLY_VALUES,
    Frozen,
    Profile,
    Resolver,
    read_config,
    suggestion,
)
from .serving.prompts import Prompt, Prompter, measure
from .serving.requests import Request, clamp, is_locked, parse_request, valid_request
from .serving.server import Server
