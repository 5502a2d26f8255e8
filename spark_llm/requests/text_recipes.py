"""The recipe of a verb that has a language model answer a template."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from spark_llm.errors import ConfigError
from spark_llm.requests.frames import inputs
from spark_llm.requests.options import OPTIONS, Options, is_column
from spark_llm.requests.template import Template
from spark_llm.requests.text import examples, tool_calls
from spark_llm.requests.text.examples import Wording
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.schema.conversion import output_schema
from spark_llm.schema.strict import StrictSchema
from spark_llm.schema.structured import OutputSchema
from spark_llm.serving.driver.backends import Defaults


def parse_template(text: str | None, options: Options) -> Template:
    if text is None:
        raise ConfigError("A template is needed. For a column that holds whole prompts, use '{prompt}'.")
    template = Template.parse(text)
    if not template.fields and "images" not in options:
        raise ConfigError(
            "The template names no column, so every row would get the same prompt. Name one in braces, as in "
            "'Summarise: {review}'; for a column that holds whole prompts, use '{prompt}'."
        )
    return template


def check_together(options: Options) -> None:
    if "schema" in options and "choices" in options:
        raise ConfigError("Pass schema or choices, not both. A schema can hold an enum.")
    if "images" in options and options.get("chat") is False:
        raise ConfigError("Images need the chat route. Leave out chat=False.")
    if "tools" in options and ("schema" in options or "choices" in options or options.get("chat") is False):
        raise ConfigError("tools goes with neither schema, choices nor chat=False. A tool's parameters are a schema.")
    if "tool_choice" in options:
        tool_calls.request_fields(options)
    if "logprobs" in options and ("choices" in options or not options.get("details")):
        raise ConfigError(
            "logprobs=True needs details=True, which holds them. choices has `probabilities` there instead."
        )


def _check_sampling(recipe: TextRecipe) -> None:
    samples = recipe.options.get("n") or 1
    if recipe.scores_labels and "n" in recipe.options:
        raise ConfigError(
            "Labels are scored and not sampled, so n would repeat one. details=True has their probabilities."
        )
    if recipe.temperature == 0 and "temperature" not in recipe.per_row and (samples > 1 or "seed" in recipe.per_row):
        what = f"n={samples}" if samples > 1 else "a column of seeds"
        raise ConfigError(
            f"At temperature 0 the model always takes its likeliest token, so {what} would pay for the same answer "
            "again and again. Pass temperature=0.8, or leave it out."
        )
    if "logprobs" in recipe.options and recipe.server and recipe.server.gives_logits:
        raise ConfigError(
            "This server gives logits in place of log-probabilities. Leave logprobs_mode out of engine_args."
        )


def text_recipe(
    template: Template | None,
    given: Mapping[str, Any],
    defaults: Defaults,
    wording: Wording | None = None,
    *,
    synonyms: Mapping[str, str] | None = None,
) -> TextRecipe:
    """Returns the recipe for a template and its options.

    `given` has been through `checked`. `synonyms` are other ways in which an example may give a label.
    """
    options: Any = {**defaults.options, **given}
    schema, images = options.pop("schema", None), options.pop("images", [])
    per_row = {name: options.pop(name) for name, one in OPTIONS.items() if one.per_row and is_column(options.get(name))}
    typed = schema if schema is None or isinstance(schema, OutputSchema) else output_schema(schema, defaults.spark)
    shots = []
    if pairs := options.get("examples"):
        options["examples"] = [(prompt, examples.in_key(answer)) for prompt, answer in pairs]
        if synonyms:
            pairs = [(prompt, synonyms.get(examples.text_of(answer).lower(), answer)) for prompt, answer in pairs]
        prompts = [(wording or Wording()).round(prompt, template) for prompt, _ in pairs]
        shots = list(
            zip(prompts, example_answers([answer for _, answer in pairs], typed, options, defaults), strict=True)
        )
    columns = (*per_row.values(), *map(inputs.as_column, images if isinstance(images, list | tuple) else [images]))
    recipe = TextRecipe(
        options,
        wording.around(template) if template and wording else template,
        per_row=tuple(per_row),
        option_columns=columns,
        schema=typed,
        shots=tuple(shots),
        template_in_keys=wording.in_keys.around(template) if template and wording and wording.in_keys else None,
        thinking=defaults.thinking,
        server=defaults.server,
    )
    _check_sampling(recipe)
    return recipe


def example_answers(
    given: Sequence[Any], schema: OutputSchema | None, options: Options, defaults: Defaults
) -> list[str]:
    """Returns the examples' answers as the model must write them."""
    is_other_server = defaults.server and defaults.server.version is None and options.get("chat") is not False
    if schema:
        texts = [examples.json_of(answer, schema, number) for number, answer in enumerate(given, 1)]
        return list(map(StrictSchema(schema.constraint).as_asked, texts)) if is_other_server else texts
    if not (choices := options.get("choices")):
        return list(map(examples.text_of, given))
    labels = [examples.label_of(answer, choices, number) for number, answer in enumerate(given, 1)]
    if is_other_server:
        return [json.dumps({"label": label}, ensure_ascii=False) for label in labels]  # as `choice_fields` asks
    return labels
