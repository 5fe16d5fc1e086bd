"""The tuning examples as a pool to look up shots in."""

from collections.abc import Sequence

from ..backends.prompts import system_columns
from ..examples.conversations import for_template
from ..examples.sameness import Example
from ..examples.splits import TUNING
from ..metrics.choices import with_letters
from ..profiles.profile import Profile
from ..serving.handler_features.bm25 import FewShotIndex, words_of


def tuning_pool(examples: Sequence[Example], fields: Sequence[str], first_index: int | None) -> FewShotIndex:
    """One row for each distinct input that has a reference, in an order that the file's order does not change."""
    tuning = [example for example in examples if example.split == TUNING and example.columns["references"]]
    distinct = {example.key: example for example in sorted(tuning, key=lambda example: example.content)}
    if not distinct:
        raise ValueError("nearest_shots shows examples with their answers, and no tuning example has a reference")
    shots = with_letters({"shots": [example.columns for example in distinct.values()]}, first_index, ())["shots"]
    groups: dict[str, int] = {}
    rows = []
    for example, shot in zip(distinct.values(), shots, strict=True):
        shot = for_template(shot, [*fields, *system_columns(shot)])
        row = {name: shot[name] if name == "input" else str(shot[name]) for name in fields if name in shot}
        rows.append(row | {"reference": shot["references"][0], "group": groups.setdefault(example.group, len(groups))})
    return FewShotIndex(rows)


def grown_pool(profile: Profile, tuning: FewShotIndex) -> FewShotIndex:
    """The profile's own pool, followed by the tuning rows that it lacks."""

    def words_in(row: dict) -> tuple[str, ...]:
        return words_of(row.get(name) for name in profile.fields)

    known = {words_in(dict(row)): row for row in profile.pool}
    groups = {row["group"]: known[words_in(row)].get("group") for row in tuning if words_in(row) in known}
    added = []
    for row in tuning:
        if words_in(row) not in known:
            group = groups.get(row["group"])
            added.append(row | {"group": f"{len(profile.pool)}+{row['group']}" if group is None else group})
    return FewShotIndex([*profile.pool, *added])
