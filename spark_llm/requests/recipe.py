"""A recipe: the small, picklable description of a task. The lazy UDF and the table runner take any."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from spark_llm import limits
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.options import OF_FREE_ANSWERS, OPTIONS, Options
from spark_llm.requests.template import Template, filled
from spark_llm.schema.json_text import as_text
from spark_llm.schema.structured import OutputSchema, Shape
from spark_llm.serving.vllm.markers import Markers
from spark_llm.transport.messages import Transport

Kind = TypeVar("Kind", bound="Recipe")
_ONE_FIELD = Template((0,), ("text",))


@dataclass(frozen=True, repr=False, eq=False)
class Recipe(ABC):
    """A row holds the values of `fields`, then those of the options in `per_row`, then any images.

    Where a checkpoint has some of a row's samples, those come last. A row that `where` rules out holds nothing.
    """

    options: Options
    template: Template | None = None
    per_row: tuple[str, ...] = ()
    option_columns: tuple[Any, ...] = ()
    """The Spark columns that give all but the fields. They stay on the driver."""
    schema: OutputSchema | None = None
    shots: tuple[tuple[str, str], ...] = ()
    """The option `examples` as the model gets it. Keys have the option, so our wording of it can change freely."""
    template_in_keys: Template | None = None
    """Stands for `template` in a checkpoint's keys, so that a verb can improve its wording without a new bill."""
    stage_of: Recipe | None = None
    """The recipe whose rows this one helps to answer. A checkpoint lists and forgets the two together."""

    name: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]
    """The fields where there is no template."""
    rows_per_request: ClassVar[int] = 1
    splits_on_refusal: ClassVar[bool] = False
    """Whether a text that the server finds too long is asked about in parts."""
    key_fields: ClassVar[tuple[str, ...]] = ()
    """The columns that go into a row's key, where those are not `fields`."""
    earlier_key_fields: ClassVar[tuple[str, ...]] = ()
    """The columns by which an earlier release made the key. Its answers are still looked up."""
    most_characters: ClassVar[int] = limits.ROW_CHARACTERS
    takes_truncate: ClassVar[bool] = True
    """Whether an error may advise that option."""
    escapes_markup: ClassVar[bool] = False
    """Whether chat markup in a value is sent as text. The releases of formats 1 and 2 sent it as it was."""
    columns_of_older_formats: ClassVar[Mapping[str, str]] = {}
    """In SQL, those of a record's columns that formats 1 and 2 held otherwise."""
    faults_of_older_formats: ClassVar[tuple[str, ...]] = ()
    """In SQL, conditions on the records that those releases got wrong for this recipe alone."""

    def __getstate__(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if name != "where"}
        return {**self.__dict__, "options": options, "option_columns": (None,) * len(self.option_columns)}

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return self.template.fields if self.template else self.arguments

    @cached_property
    def image_columns(self) -> int:
        return len(self.option_columns) - len(self.per_row)

    @cached_property
    def characters_of_shots(self) -> int:
        return sum(len(prompt) + len(answer) for prompt, answer in self.shots)

    @cached_property
    def is_whole_prompt(self) -> bool:
        """Whether the values are all of the prompt. As a raw completion, such a prompt keeps its markup."""
        return self.template is None or not self.template.render([""] * len(self.fields)).strip()

    def text(self, values: list[str], markers: Markers | None = None) -> str:
        """Returns the template with these values in it. With `markers`, none of those is left in a value."""
        template = self.template or _ONE_FIELD
        text = template.render(values)
        if markers is None or not markers.is_in(text):
            return text
        literal = {at for at, part in enumerate(template.parts) if isinstance(part, str)}
        return "".join(markers.escape_pieces(template.pieces(values), literal))

    @property
    @abstractmethod
    def result(self) -> Shape: ...

    @property
    def stored_as(self) -> str:
        """How a checkpoint holds the value: text, json or vector."""
        return "json"

    @property
    def extra_details(self) -> dict[str, Shape]:
        """The fields of `details` that only this kind of row has. An Answer holds their values in `extras`."""
        return {}

    @abstractmethod
    def answerer(self, transport: Transport) -> Answerer: ...

    @property
    def conditions(self) -> list[str]:
        """What all of its answers rest on besides their keys."""
        return ["validators"] if self.schema and self.schema.pickled_model else []

    @property
    def needs_of_records(self) -> list[str]:
        """In SQL, what a stored record must have to serve this call, although it may serve others without."""
        return []

    def as_a(self, kind: type[Kind], **changes: Any) -> Kind:
        """Returns a recipe of another class, with the fields that the two share."""
        shared = {one.name: getattr(self, one.name) for one in fields(kind) if hasattr(self, one.name)}
        return kind(**{**shared, **changes})

    def without_cache(self: Kind) -> Kind:
        """Returns the recipe with the executors' reply cache switched off, also for the recipes that it holds."""
        held = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "stage_of"}
        inner: dict[str, Any] = {name: one.without_cache() for name, one in held.items() if isinstance(one, Recipe)}
        return replace(self, options={**self.options, "cache": False}, **inner)

    def images_in(self, values: list[Any]) -> list[Any]:
        first = len(self.fields) + len(self.per_row)
        return values[first : first + self.image_columns]

    def typed_value(self, answer: Answer) -> Any:
        """Returns an answer's value from its text, under a schema."""
        assert self.schema
        return self.schema.parse(answer.text or "")

    def model_of(self, values: list[Any]) -> str | None:
        """Returns the adapter or model that a row asks for by name."""
        return None

    @property
    def sql_model_of_row(self) -> str | None:
        """SQL for what `model_of` gives, from the column `request`. None where it is the same for all rows."""
        if "adapter" not in self.per_row:
            return None
        return f"get_json_object(request, '$.v{len(self.fields) + self.per_row.index('adapter')}')"

    def shown(self, values: list[Any], markers: Markers) -> str | None:
        """Returns a row's request for a person to read, or None if the row is skipped. Raises RowError."""
        given = filled(values, self.fields, self.options.get("null_as")) if values else None
        return None if given is None else self.text([as_text(value) for value in given])

    @property
    def is_greedy(self) -> bool:
        """Whether a request always gets the same answer, even without a seed."""
        return True

    @property
    def is_repeatable(self) -> bool:
        return self.is_greedy or "seed" in self.options or "seed" in self.per_row

    def fingerprint(self, model: str, also: Collection[str] = ()) -> str:
        """Returns a hash of what decides every row's answer, and of the options in `also`.

        It names a checkpoint's task.
        """
        options = {name: value for name, value in self.options.items() if OPTIONS[name].in_key or name in also}
        template = self.template_in_keys or self.template
        described = {
            "model": model,
            "template": template and template.parts,
            "options": options,
            "per_row": [name for name in self.per_row if OPTIONS[name].in_key],
            **self._own_part_of_the_key(),
        }
        return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()

    def in_older_formats(self) -> Recipe | None:
        """Returns the recipe under which formats 1 and 2 hold this one's answers, or None if they cannot."""
        if any(name in self.options for name in OF_FREE_ANSWERS):
            return None  # format 1's keys could not tell them from a plain call
        return replace(self, template=self.template_in_keys or self.template, template_in_keys=None)

    def _own_part_of_the_key(self) -> dict[str, Any]:
        return {"recipe": self.name}
