"""A schema binds what its author means, in whatever form it is given. llguidance's own mask is asked."""

import json
from typing import Annotated, Literal

import pydantic
import pytest
import tiny
from handling import handler, job_for

import grugkit as gk
from grugkit.serving.handler_features.constraints import first_constraint

OBJECT = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


class Person(pydantic.BaseModel):
    name: str


class Open(Person, extra="allow"):
    pass


class Team(pydantic.BaseModel):
    lead: Person | None = None
    members: list[Person] = []
    properties: dict[str, Person] = {}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: int = 0


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


class Home(pydantic.BaseModel):
    pet: Pet


class Zoo(pydantic.BaseModel):
    pets: list[Pet | None]


def can_write(schema, value):
    words = tiny.tokenizer()
    serve = handler(tiny.model(), words, gk.Profile(defaults={"json_schema": schema}))
    constraint = first_constraint(serve.tokenizer, job_for(serve, "Hi"))
    for token in words.encode(json.dumps(value), add_special_tokens=False):
        if not constraint.takes(token):
            return False
        constraint = constraint.after(token)
    return constraint.takes(tiny.EOS)


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (Person, lambda person: person),
        (Team, lambda person: {"lead": person}),
        (Team, lambda person: {"members": [person]}),
        (Team, lambda person: {"properties": {"any key": person}}),
        (pydantic.TypeAdapter(list[Person]), lambda person: [person]),
    ],
)
def test_a_class_has_only_its_own_fields_at_any_depth(schema, place):
    assert can_write(schema, place({"name": "a"}))
    assert not can_write(schema, place({"name": "a", "age": 3}))


def test_a_class_may_allow_more():
    assert can_write(Open, {"name": "a", "age": 3})


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "person", "strict": True, "schema": OBJECT},
        {"type": "json_schema", "json_schema": {"name": "person", "schema": OBJECT}},
        {"type": "json_schema", "name": "person", "schema": OBJECT},
        {"type": "function", "function": {"name": "add", "parameters": OBJECT}},
        {"name": "add", "input_schema": OBJECT},
        {"type": "json", "value": OBJECT},
        json.dumps({"name": "person", "schema": OBJECT}),
    ],
)
def test_a_wrapped_schema_is_unwrapped(wrapped):
    assert can_write(wrapped, {"name": "a"})
    assert not can_write(wrapped, "hello") and not can_write(wrapped, {})


@pytest.mark.parametrize("schema", [{"name": "string"}, {"properties": OBJECT["properties"]}, {"title": "Person"}])
def test_a_schema_that_would_bind_nothing_is_refused(schema, model):
    with pytest.raises(ValueError, match='has no "type"'):
        model.generate("Hi", json_schema=schema)
    with pytest.raises(ValueError, match='has no "type"'):
        model.with_profile(gk.Profile(defaults={"json_schema": schema})).explore("Hi", [])


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (Home, lambda pet: {"pet": pet}),
        (Home.model_json_schema(), lambda pet: {"pet": pet}),
        (Zoo, lambda pet: {"pets": [pet, None]}),
        (pydantic.RootModel[Pet], lambda pet: pet),
        (pydantic.TypeAdapter(Pet), lambda pet: pet),
    ],
)
def test_a_tagged_union_whose_tags_have_defaults(schema, place):
    assert can_write(schema, place({"kind": "cat", "lives": 7})) and can_write(schema, place({"kind": "dog"}))
    assert not can_write(schema, place({"lives": 7})) and not can_write(schema, place({"kind": "cow"}))
