"""`classify`: a label for every row, from the model or, within a promise of agreement, from a cheap classifier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame

from spark_llm.errors import ConfigError
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import argument, check_new_column, check_share, output_argument
from spark_llm.log import logger
from spark_llm.operators.labels.cascade.targets import FAILED, UNDECIDED, Agreement, Rule, Sample
from spark_llm.operators.labels.labelling import LABELS_SHOWN, Labelling
from spark_llm.requests.frames.fixed_texts import refuse_fields_in
from spark_llm.requests.options import LABELS, OF_FREE_ANSWERS, Flag, TextOptions, names_of, shown
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.examples import Wording
from spark_llm.requests.text_recipes import parse_template, text_recipe
from spark_llm.serving.driver.backends import Defaults


@dataclass(frozen=True, kw_only=True)
class Classify(Labelling):
    """Add a column `label` to every row."""

    verb = "classify"
    may_reorder_template = True
    option_names = names_of(TextOptions, but=("choices", "schema", *OF_FREE_ANSWERS))

    labels: Sequence[str] | Mapping[str, str] = argument(
        Flag(list, "Labels with commas between them, or a .txt or .json file of them.", "A,B")
    )
    output: str = output_argument("label")
    agreement: float | None = argument(
        Flag(float, "Spare calls, and still give this share of the rows the model's label.", "SHARE"), None
    )

    @property
    def target(self) -> Agreement | None:
        return None if self.agreement in (None, 1) else Agreement(self.agreement or 0, self.confidence)

    def check(self) -> None:
        super().check()
        check_share("agreement", self.agreement)
        are_labels, rule = LABELS
        if not are_labels(list(self.labels) if isinstance(self.labels, Mapping) else self.labels):
            raise ConfigError(f"labels must be {rule}, or a dict of their descriptions, not {shown(self.labels)}.")
        if self.features is not None and self.agreement is None:
            raise ConfigError("features is for the classifier, which only agreement= turns on. Pass agreement=0.95.")

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        check_new_column(self.output, df.columns)
        labels = {label: self._descriptions.get(label) for label in self.labels}
        for label, description in labels.items():
            refuse_fields_in(f"The description of {label!r}", description, df.columns)
        template = parse_template(self.template, self.options)
        wording = replace(wording_for_the_model(labels), in_keys=_wording_in_keys(labels))
        recipe = text_recipe(template, {**self.options, "choices": list(self.labels)}, defaults, wording)
        self.scoring.check_server(recipe)
        return {self.output: recipe}

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        result, finding = self.labelled(runner, df, recipes)
        if finding.sample and self.agreement:
            promise = f"at least {100 * self.agreement:g}% of the rows have the model's label"
            logger.info("With confidence %g, %s.", self.confidence, promise)
            _report_labels(list(self.labels), finding.sample, finding.rule)
        return result

    @property
    def about(self) -> dict[str, Any]:
        return {**super().about, "options": {"descriptions": self._descriptions} if self._descriptions else {}}

    @property
    def _descriptions(self) -> dict[str, str]:
        return dict(self.labels) if isinstance(self.labels, Mapping) else {}


def wording_for_the_model(labels: Mapping[str, str | None]) -> Wording:
    """Lists the labels before the row's text, so that the prefix cache holds them. It may change freely."""
    return _wording_in_keys(labels)


def _wording_in_keys(labels: Mapping[str, str | None]) -> Wording:
    """Returns the wording that stands in checkpoints' keys. It must never change."""
    lines = [f"- {label}: {description}\n" if description else f"- {label}\n" for label, description in labels.items()]
    return Wording(f"Choose the label that fits best:\n{''.join(lines)}\n", "\n\nAnswer with the label alone.")


def _report_labels(labels: list[str], sample: Sample, rule: Rule) -> None:
    decided, is_labelled = rule.decide(sample.guesses, sample.margins), sample.truths != FAILED
    is_lost = is_labelled & (decided != UNDECIDED) & (decided != sample.truths)
    seen, lost = (Counter(labels[truth] for truth in sample.truths[some]) for some in (is_labelled, is_lost))
    worst_first = sorted(seen, key=lambda label: (-lost[label] / seen[label], label))
    listed = [f"{label} {seen[label] - lost[label]}/{seen[label]}" for label in worst_first[:LABELS_SHOWN]]
    more = ", ..." if len(seen) > LABELS_SHOWN else ""
    logger.info("Agreement in the test sample, lowest first: %s%s.", ", ".join(listed), more)
    if vanishing := [label for label in worst_first if lost[label] >= max(2, seen[label] / 2)]:
        logger.warning(
            "The classifier gives another label to half or more of the sampled rows that the model calls %s. The "
            "promise covers the table, and not each label. Raise agreement, or find those rows with filter(recall=).",
            ", ".join(map(repr, vanishing[:LABELS_SHOWN])),
        )
