import datetime
import enum
import json
import re
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from pyspark.sql import types as T

from spark_llm import ConfigError
from spark_llm.errors import RowError
from spark_llm.schema.conversion import output_schema, spark_type

MOMENTS = st.datetimes(
    datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1), timezones=st.just(datetime.timezone.utc)
)
LEAVES = st.sampled_from(
    [
        (T.StringType(), st.text()),
        (T.BooleanType(), st.booleans()),
        (T.ByteType(), st.integers(-128, 127)),
        (T.IntegerType(), st.integers(-(2**31), 2**31 - 1)),
        (T.LongType(), st.integers(-(2**63), 2**63 - 1)),
        (T.DoubleType(), st.floats(allow_nan=False, allow_infinity=False)),
        (T.DecimalType(38, 6), st.integers(-(10**38) + 1, 10**38 - 1).map(lambda n: Decimal(f"{n}e-6"))),
        (T.DateType(), st.dates()),
        (T.TimestampType(), MOMENTS),
    ]
)


def struct(fields):
    kind = T.StructType([T.StructField(name, field[0]) for name, field in fields.items()])
    return kind, st.fixed_dictionaries({name: field[1] for name, field in fields.items()})


TYPES = st.recursive(
    LEAVES,
    lambda inner: (
        inner.map(lambda item: (T.ArrayType(item[0]), st.lists(item[1], max_size=3)))
        | st.dictionaries(st.text("ab .é", min_size=1, max_size=3), inner, min_size=1, max_size=3).map(struct)
    ),
    max_leaves=6,
)


def dumps(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(dumps, value))}]"
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(value, default=lambda moment: moment.isoformat())


@given(TYPES, st.data())
def test_any_type_maps_to_itself_and_its_values_arrive_exactly(described, data):
    kind, value = described[0], data.draw(described[1])
    schema = output_schema(kind, None)
    assert spark_type(schema.shape) == kind
    jsonschema.validate(json.loads(dumps(value)), schema.constraint)
    assert schema.parse(dumps(value)) == value


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Part(pydantic.BaseModel):
    count: int = pydantic.Field(ge=1, multiple_of=2)


class Order(pydantic.BaseModel):
    mood: Mood
    size: Literal[1, 2]
    price: Decimal = pydantic.Field(max_digits=6, decimal_places=2)
    parts: list[Part]
    due: datetime.date | None = None
    note: str = "none"
    extra: dict[str, float] = {}


def test_a_pydantic_model_gives_the_type_the_defaults_and_the_rules():
    schema = output_schema(Order, None)
    assert spark_type(schema.shape).simpleString() == (
        "struct<mood:string,size:bigint,price:decimal(6,2),parts:array<struct<count:bigint>>,due:date,note:string,"
        "extra:map<string,double>>"
    )
    good = {"mood": "bad", "size": 2, "price": 19.99, "parts": [{"count": 2}]}
    assert schema.parse(json.dumps(good)) == {
        **good,
        "price": Decimal("19.99"),
        "due": None,
        "note": "none",
        "extra": {},
    }
    assert "multipleOf" not in json.dumps(schema.constraint)
    for bad in ({"mood": "fine"}, {"parts": [{"count": 3}]}, {"due": "2023-02-30"}, {"price": 10000}, {"mood": None}):
        with pytest.raises(RowError) as caught:
            schema.parse(json.dumps({**good, **bad}))
        assert caught.value.kind == "invalid_output"


def test_a_multiple_is_judged_in_decimals():
    assert output_schema({"type": "number", "multipleOf": 0.01}, None).parse("19.99") == 19.99


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Budget(pydantic.BaseModel):
    city: str = pydantic.Field(pattern="^[A-Z]")
    name: str = pydantic.Field("é", pattern=r"^\p{L}+$")
    code: str = pydantic.Field("AB-1", pattern=r"^[A-Z]{2}-\d+$")
    quote: str = pydantic.Field("", max_length=200)
    share: float = pydantic.Field(0.5, ge=0, le=1)
    count: int = pydantic.Field(1, gt=0)
    price: Decimal = pydantic.Field(Decimal(1), max_digits=6, decimal_places=2)
    paid: bool | None = None
    day: datetime.date | None = None
    at: datetime.datetime | None = None
    costs: dict[Literal["food", "rent"], int] = pydantic.Field(default_factory=dict)
    weights: dict[Level, float] = pydantic.Field(default_factory=dict)
    named: dict[Annotated[str, pydantic.Field(pattern=r"^\p{Lu}")], int] = pydantic.Field(default_factory=dict)
    tags: list[str] = pydantic.Field(default_factory=list)
    sizes: set[int] = pydantic.Field(default_factory=set)
    parts: list[Part] = pydantic.Field(default_factory=lambda: [Part(count=2)])


def test_the_engine_gets_only_the_constraints_that_it_reads_rightly():
    fields = output_schema(Budget, None).constraint["properties"]
    limits = {name: {key: node[key] for key in node.keys() - {"type", "title"}} for name, node in fields.items()}
    assert [limits[name] for name in ("city", "name", "quote", "share")] == [{}] * 4
    assert (limits["code"], limits["count"]) == ({"pattern": r"^[A-Z]{2}-\d+$"}, {"minimum": 1})
    assert [limits[name]["propertyNames"]["enum"] for name in ("costs", "weights")] == [["food", "rent"], ["1", "2"]]
    for pattern in ("^a|b$", "^.+$", "^[^x]+$", "^[ -~]+$", r"^\w+$", r"^a\$", '^"$', "^(?=a)a$"):
        assert "pattern" not in output_schema({"type": "string", "pattern": pattern}, None).constraint


def test_a_factory_that_gives_something_new_each_time_is_not_used_and_changes_no_key():
    class Note(pydantic.BaseModel):
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    assert output_schema(Note, None).parse("{}") == {"id": None}
    assert output_schema(Note, None).fingerprint == output_schema(Note, None).fingerprint


NUMBERS = st.integers(-3, 9) | st.sampled_from(
    [0.25, 0.123456789, 2.0, 19.99, "2", " 4 ", "0.5", "19.99", "x", True, None]
)
TEXTS = st.sampled_from(["Porto", "porto", 'She said "go" and left', "AB-12", "Ünï", "a\nb", "x" * 201, 5]) | st.text()
TIMES = st.sampled_from(
    [
        "2024-02-29",
        "2024-02-29T00:00:00Z",
        "2024-02-29 10:30:00.25",
        "2024-02-29T10:30+02:00",
        86400,
        "86400",
        1.7e12,
        "",
    ]
)
FIELDS = {
    **dict.fromkeys(("city", "name", "code", "quote"), TEXTS),
    **dict.fromkeys(("share", "count", "price"), NUMBERS),
    **dict.fromkeys(("day", "at"), TIMES),
    **dict.fromkeys(
        ("costs", "weights", "named"),
        st.dictionaries(st.sampled_from(["food", "Total", "1", "2"]), NUMBERS, max_size=2),
    ),
    "paid": st.sampled_from([True, "yes", "False", 0, 1.0, 2, None]),
    "tags": st.lists(TEXTS, max_size=2),
    "sizes": st.lists(NUMBERS, max_size=3),
    "parts": st.lists(st.fixed_dictionaries({"count": NUMBERS}), max_size=2),
    "extra": TEXTS,
}


@seed(10)
@settings(max_examples=1500)
@given(st.data())
def test_a_reply_that_pydantic_accepts_is_accepted_with_the_same_value(budget_schema, data):
    names = data.draw(st.sets(st.sampled_from(sorted(FIELDS)), max_size=2))
    reply = json.dumps({"city": "Porto", **{name: data.draw(FIELDS[name]) for name in sorted(names)}})
    try:
        wanted = Budget.model_validate_json(reply).model_dump()
    except pydantic.ValidationError:
        return
    wanted["weights"] = {str(level.value): weight for level, weight in wanted["weights"].items()}
    found = budget_schema.parse(reply)
    assert {**found, "sizes": sorted(found["sizes"])} == {**wanted, "sizes": sorted(wanted["sizes"])}


@pytest.fixture(scope="module")
def budget_schema():
    return output_schema(Budget, None)


def test_what_the_engine_is_not_given_is_still_validated(budget_schema):
    for bad in ({"city": "porto"}, {"name": "a1"}, {"quote": "x" * 201}, {"share": 2}, {"costs": {"total": 1}}):
        with pytest.raises(RowError, match="breaks the schema"):
            budget_schema.parse(json.dumps({"city": "Porto", **bad}))


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (Tree, "recursive"),
        (T.StructType().add("b", T.BinaryType()), r"schema\.b is binary"),
        (T.MapType(T.IntegerType(), T.StringType()), "JSON cannot hold"),
        (T.StructType().add("a", "string").add("A", "string"), "Rename one"),
        ({"type": "object"}, "without properties"),
        ({"type": "array"}, "Give it one type"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "union"),
        ({"$ref": "http://schemas.test/a.json"}, "not defined in the schema"),
        ({"type": "strng"}, "not a valid JSON Schema"),
        ('{"type": ', "starts like JSON"),
        (42, "schema must be"),
    ],
)
def test_an_unsupported_schema_is_refused(schema, message):
    with pytest.raises(ConfigError, match=message):
        output_schema(schema, None)


@pytest.mark.parametrize(
    ("schema", "ddl"),
    [
        ({"type": "string", "total": "double"}, "type string, total double"),
        ({"type": "string", "title": "string"}, "type string, title string"),
        ({"vendor": str, "line items": ["string"]}, "vendor string, `line items` array<string>"),
        ({"vendor": {"type": "string"}, "place": {"city": "str"}}, "vendor string, place struct<city: string>"),
        ('{"total": "number"}', "total double"),
    ],
)
def test_a_dict_of_names_and_types_is_shown_as_ddl(schema, ddl):
    with pytest.raises(ConfigError, match=re.escape(f'schema="{ddl}"')):
        output_schema(schema, None)


@pytest.mark.parametrize(
    "more", [{}, {"format": "date"}, {"title": "Text", "description": "A text"}, {"enum": ["int"]}]
)
def test_a_schema_of_one_value_is_not_taken_for_one(more):
    assert output_schema({"type": "string", **more}, None).shape.kind in ("string", "date")


def test_the_grammar_lets_a_time_go_without_an_offset():
    for schema in (T.TimestampType(), {"type": "string", "format": "date-time"}):
        constraint = output_schema(schema, None).constraint
        assert "format" not in constraint
        for said in ("2024-02-29 21:00", "2024-02-29T21:00:00", "2024-02-29T21:00:00.5-05:00"):
            assert re.fullmatch(constraint["pattern"], said)


def test_a_pattern_that_backtracks_without_end_costs_its_row():
    with pytest.raises(RowError, match="pattern"):
        output_schema({"type": "string", "pattern": r"^(a|aa)+(?=b)\\1$"}, None).parse(json.dumps("a" * 80))


PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@pytest.mark.parametrize(
    "wrapped",
    [
        {"type": "json_schema", "json_schema": {"name": "person", "strict": True, "schema": PERSON}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}},
        {"format": {"type": "json_schema", "name": "person", "schema": PERSON}},
        {"type": "function", "function": {"name": "f", "description": "A person.", "parameters": PERSON}},
        json.dumps({"name": "person", "schema": PERSON}),
    ],
)
def test_a_schema_is_taken_out_of_its_envelope(wrapped):
    assert output_schema(wrapped, None) == output_schema(PERSON, None)


def test_what_only_looks_like_an_envelope_is_refused_with_its_cause():
    for given_schema, cause in (({"type": "json_object"}, "names no fields"), ({"text": {"type": "string"}}, "DDL")):
        with pytest.raises(ConfigError, match=cause):
            output_schema(given_schema, None)
