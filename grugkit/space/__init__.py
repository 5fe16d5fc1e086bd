"""From a space, as the user writes it, to distinct complete settings and their labels."""

from .labels import RUN, ChangeLabels, Labels, describe, varying
from .names import NAMED_AXES, OUTPUT_CONSTRAINTS, Names, names_in
from .prompts import PROMPT_AXES, decoding_of, own_value, prompt_of
from .settings import (
    MAX_SETTINGS,
    Grid,
    Plan,
    Range,
    Space,
    check_values,
    checked,
    default_space,
    grids,
    has_effect,
    in_order,
    key,
    plan,
    resolve,
    with_baseline,
)
