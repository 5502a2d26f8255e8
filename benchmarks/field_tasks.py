"""Three tasks of pulling fields out of short texts. The texts are filled in from model-written patterns."""

import random
import re
from dataclasses import dataclass

import pydantic

_FIRMS = [
    "Delta Foods",
    "Northwind Tools",
    "Blue Harbor",
    "Oakline Paper",
    "Vega Electric",
    "Summit Dairy",
    "Kite Labs",
]
_CITIES = ["Lisbon", "Denver", "Osaka", "Leeds", "Nairobi", "Toronto", "Lyon"]
_JOBS = ["welder", "data analyst", "nurse", "bus driver", "chef", "accountant", "librarian"]
_GOODS = ["kettle", "desk lamp", "backpack", "blender", "monitor", "office chair", "tent"]


@dataclass(frozen=True)
class Field:
    name: str
    description: str
    draw: object
    sentence: str | None = None
    """For an optional field, the sentence that states it."""


@dataclass(frozen=True)
class FieldTask:
    kind: str
    opening: str
    fields: tuple[Field, ...]

    def reversed(self):
        """With its optional fields in the other order."""
        return FieldTask(self.kind, self.opening, (*self.required, *self.optional[::-1]))

    @property
    def required(self):
        return [field for field in self.fields if not field.sentence]

    @property
    def optional(self):
        return [field for field in self.fields if field.sentence]

    @property
    def template(self):
        listed = ", ".join(f"{field.name} ({field.description})" for field in self.fields)
        return f"{{text}}\n\nFrom this {self.kind}, give JSON with {listed}. Use null if not stated."

    @property
    def ddl(self):
        return ", ".join(f"{field.name} string" for field in self.fields)

    @property
    def described_ddl(self):
        return ", ".join(f'{field.name} string COMMENT "{field.description}"' for field in self.fields)

    @property
    def model(self):
        kinds = {field.name: (str | None, None) if field.sentence else (str, ...) for field in self.fields}
        return pydantic.create_model("Fields", **kinds)

    def rows(self, count, seed=0):
        """Pairs of a text and its fields. Each optional field is in half of them."""
        rng, by_name, rows = random.Random(seed), sorted(self.fields, key=lambda field: field.name), []
        for number in range(count):
            values = {field.name: field.draw(rng) for field in by_name}
            sentences = [self.opening.format(number=rng.randrange(1000, 9999), **values)]
            for at, field in enumerate(field for field in by_name if field.sentence):
                if (number + 1) >> at & 1:
                    sentences.append(field.sentence.format(values[field.name]))
                else:
                    values[field.name] = None
            rows.append((" ".join(sentences), values))
        return rows


_TERMS = [
    "Please keep this message for your records.",
    "We handle personal data as our privacy notice describes.",
    "Nothing in these terms limits your rights under the law.",
    "Our staff are happy to answer any questions that you may have.",
    "We review our processes regularly, and welcome suggestions.",
    "Any change to these terms must be agreed in writing.",
    "We take care to reduce waste and to save energy where we can.",
    "If a part of these terms is void, the rest remains in force.",
    "Complaints are dealt with fairly and in the order of their arrival.",
    "This message is confidential, and meant only for its recipient.",
]


def small_print(rng, words):
    """About so many words, in paragraphs that state no field."""
    return "\n\n".join(" ".join(rng.sample(_TERMS, 4)) for _ in range(max(1, words // 40)))


def spread_out(text, words, seed):
    """With small print between its sentences, so that they stand at the start, the middle and the end."""
    rng, (opening, *others) = (
        random.Random(seed),
        re.split(r"(?<=\.) (?=Your|Please|You will|Send|Follow|It should)", text),
    )

    return "\n\n".join([opening, small_print(rng, words // 2), *others[:1], small_print(rng, words // 2), *others[1:]])


def _one_of(values):
    return lambda rng: rng.choice(values)


def _code(prefix):
    return lambda rng: f"{prefix}-{rng.randrange(1000, 9999)}"


def _date(rng):
    return f"2026-{rng.randrange(3, 13):02}-{rng.randrange(1, 29):02}"


def _email(rng):
    return f"{rng.choice(['jobs', 'hiring', 'people'])}{rng.randrange(10, 99)}@example.com"


TASKS = {
    "invoices": FieldTask(
        "invoice",
        "Invoice {number} from {vendor}, issued 2026-02-13. Total: $232.25.",
        (
            Field("vendor", "who issued it", _one_of(_FIRMS)),
            Field("po_number", "the order number", _code("PO"), "Your order: {}."),
            Field("due_date", "when payment is due", _date, "Please pay by {}."),
        ),
    ),
    "job advertisements": FieldTask(
        "job advertisement",
        "We are looking for a {job} to join our team. Full time, with 25 days of holiday.",
        (
            Field("job", "the job's title", _one_of(_JOBS)),
            Field("city", "where the job is", _one_of(_CITIES), "You will work in {}."),
            Field("email", "where to apply", _email, "Send your application to {}."),
        ),
    ),
    "shipping notices": FieldTask(
        "shipping notice",
        "Good news: your {item} has left our warehouse.",
        (
            Field("item", "what was shipped", _one_of(_GOODS)),
            Field("tracking_code", "the code to follow the parcel", _code("TR"), "Follow it with the code {}."),
            Field("arrival_date", "when it should arrive", _date, "It should arrive on {}."),
        ),
    ),
}
