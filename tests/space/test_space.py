import copy
import pickle

import numpy as np
import pytest

import grugkit as gk
from grugkit import space as settings
from grugkit.profiles.resolver import Resolver

GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "max_new_tokens": 20,
}


def plan(space, configured=None, seq2seq=False, **profile):
    return settings.plan(settings.grids(space), Resolver(gk.Profile(**profile), configured or {}, seq2seq))


def modes(space, **options):
    return [(s["do_sample"], s["num_beams"], s.get("temperature")) for s in plan(space, **options).settings]


def test_resolution_order():
    configured = {"do_sample": True, "temperature": 0.1, "top_p": 0.5, "repetition_penalty": 1.5}
    base, swept = plan({"temperature": [1]}, configured, defaults={"top_p": 0.8}).settings
    assert base == {
        **GREEDY,
        "do_sample": True,
        "temperature": 0.1,
        "top_p": 0.8,
        "top_k": 50,
        "repetition_penalty": 1.5,
    }
    assert swept == {**base, "temperature": 1.0} and type(swept["temperature"]) is float


def test_what_a_temperature_and_beams_imply():
    assert modes({"temperature": [0, 0.7]}, defaults={"num_beams": 4}) == [
        (False, 4, None),
        (False, 1, None),
        (True, 1, 0.7),
    ]
    assert modes({"num_beams": [1, 2]}, defaults={"temperature": 0.7}) == [
        (True, 1, 0.7),
        (False, 1, None),
        (False, 2, None),
    ]
    assert modes({"num_beams": [1, 2], "temperature": [0.5]})[1:] == [(True, 1, 0.5), (False, 2, None)]
    assert modes({"num_beams": [2], "do_sample": [True]})[1:] == [(True, 2, 1.0)]


@pytest.mark.parametrize(
    ("fixed", "axis"), [({"do_sample": [False]}, "temperature"), ({"num_beams": [1]}, "length_penalty")]
)
def test_inactive_parameters_merge(fixed, axis):
    result = plan({**fixed, axis: [0.5, 0.9]})
    assert (result.settings, result.merged, result.inactive) == ((GREEDY,), 1, (axis,))


def test_an_encoder_decoders_total_lengths_become_new_tokens():
    (base,) = plan([], {"max_length": 142, "min_length": 56}, seq2seq=True).settings
    assert base == {**GREEDY, "max_new_tokens": 141, "min_new_tokens": 55}


def test_numpy_values_and_none():
    result = plan({"temperature": np.array([0.5]), "top_k": [None], "no_repeat_ngram_size": np.arange(2, 3)})
    assert (result.settings[1]["top_k"], type(result.settings[1]["no_repeat_ngram_size"])) == (0, int)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"temprature": [1]}, "did you mean 'temperature'"),
        ({"top_p": [1.5]}, "top_p must be a number from 0 to 1, got 1.5"),
        ({"num_beams": [2.5]}, "whole number"),
        ({"num_beams": [True]}, "whole number"),
        ({"temperature": [float("nan")]}, "temperature"),
        ({"repetition_penalty": [0]}, "from 1e-06"),
        ({"do_sample": ["maybe"]}, "true or false"),
        ({"num_beams": []}, "no values"),
        ({"num_beams": [1000]}, "limit of 64"),
        ({"num_return_sequences": [2]}, "samples="),
        ({"top_k": range(1000), "num_beams": range(1000), "max_new_tokens": range(1000)}, "limit of 10,000"),
    ],
)
def test_bad_spaces(space, message):
    with pytest.raises(ValueError, match=message):
        plan(space)


def test_locks_and_clamps():
    with pytest.raises(ValueError, match=r"locks do_sample.*replace\(locked=\{\}\)"):
        plan({"temperature": [0.7]}, locked={"do_sample": False})
    with pytest.raises(ValueError, match="clamps"):
        plan({"max_new_tokens": [600]}, clamps={"max_new_tokens": (1, 512)})
    resolver = Resolver(gk.PROFILES["atmic"], {}, False)
    default = settings.plan(settings.default_space(resolver), resolver).settings
    assert [s["repetition_penalty"] for s in default] == [1.15, 1.0, 1.1, 1.2]


def test_a_profile_is_immutable_plain_data():
    profile = gk.Profile(defaults={"top_k": "5"}, stop="\n")
    with pytest.raises(TypeError, match="replace"):
        profile.defaults["top_k"] = 1
    with pytest.raises(AttributeError):
        profile.template = "x"
    assert (profile.defaults, profile.stop, profile.replace(system="s").system) == ({"top_k": 5}, ("\n",), "s")
    for each in (profile, *gk.PROFILES.values()):
        assert each == pickle.loads(pickle.dumps(each)) == copy.deepcopy(each) == gk.Profile.from_dict(each.to_dict())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"template": "no field"}, "where the input goes"),
        ({"template": "{input} {reference}"}, "names the reference"),
        ({"defaults": {"temp": 1}}, "not a parameter"),
        ({"chat": "false"}, "chat must be bool or None"),
        ({"sytem": "x"}, "did you mean 'system'"),
        ({"reply": {"out": "txt"}}, "one of text"),
    ],
)
def test_bad_profiles(fields, message):
    with pytest.raises(ValueError, match=message):
        gk.Profile().replace(**fields)
