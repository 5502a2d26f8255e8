"""A cascade's table on Spark. It works on the distinct requests, and the user's rows get their labels at the end.

Samples are drawn by a hash of each prompt, so a resumed call draws the same rows. A change to that hash would have
other rows paid for.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm.display import counted
from spark_llm.errors import ConfigError
from spark_llm.execution import plan
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.log import logger
from spark_llm.operators.labels.cascade.loop import Drawn, Trained
from spark_llm.operators.labels.cascade.targets import FAILED, UNDECIDED, YES, Rule, Sample, Target, scores
from spark_llm.requests.frames import columns, inputs
from spark_llm.requests.frames.columns import IDENTITY
from spark_llm.requests.recipe import Recipe

if TYPE_CHECKING:
    from spark_llm.operators.labels.cascade.classifier import Classifier, Examples

_LONGEST_TEXT = 4000
_PLACES_AT_ONCE = 10_000
_MOST_SAMPLE_ROWS = 200_000


def decided_by(who: str, answers: DataFrame) -> DataFrame:
    return answers.withColumn("answer", F.col("answer").withField("decided_by", F.lit(who)))


class CascadeTable:
    """Rows that an earlier call's cascade has settled keep their labels, and stay out of the samples and the promise.

    The promise then holds for each call's new rows by themselves, and so for the table that they make up.
    """

    def __init__(
        self, runner: Runner, df: DataFrame, output: str, recipe: Recipe, features: Column | None, rules: str
    ) -> None:
        """Reads the table. `features` is the column that `classifier_input` gave. Without it there is no classifier.

        `rules` stands for all that a guess rests on, besides its request.
        """
        self._runner = runner
        self._workspace = runner.workspace
        self._recipe = recipe
        self._labels = F.array(*map(F.lit, recipe.options.get("choices") or ()))
        extras = {} if features is None else {"seed": _seed(df, recipe), "input": features}
        self._rows = runner.read(df, {output: recipe}, extras)
        self._requests = runner.requests(self._rows)
        self._subject = F.concat_ws(" ", F.lit(f"label {rules}"), *IDENTITY).alias("subject")
        self.settled_rows = 0
        if features is not None:
            self._requests = replace(self._requests, frame=self._with_settled_labels())
        self.requests_avoided = 0
        self._asked = Drawn()
        self._trained_on = 0.0
        self._examples: Examples | None = None
        self._classifier: Classifier | None = None

    @property
    def requests(self) -> int:
        return self._requests.count

    @property
    def rows(self) -> int:
        return self._workspace.totals(self._requests.frame, rows="sum(if(seed is null, 0, rows))").rows or 0

    def train(self, share: float, target: Target, meanwhile: Drawn) -> Trained:
        from spark_llm.operators.labels.cascade.classifier import Examples  # scikit-learn takes a second to load

        self._ask(Drawn(training=share))
        is_new = f"place >= {1 - share!r}d and place < {1 - self._trained_on!r}d"
        sample = self._labelled(is_new).where("input is not null and truth is not null")
        found = sorted(self._workspace.collect(sample.select("place", "input", "truth")), key=lambda row: -row.place)
        examples = self._examples = self._examples or Examples()
        logger.info("Training the classifier on %s.", counted(len(examples.labels) + len(found), "row"))

        def train() -> tuple[Classifier, float]:
            examples.add([row.input for row in found], [row.truth for row in found])
            return examples.trained(target.share_sent, target.has_rare_labels)

        pool = ThreadPoolExecutor(1)
        training = pool.submit(train)
        pool.shutdown(wait=False)
        self._ask(meanwhile)
        self._classifier, share_sent = training.result()
        self._trained_on = share
        return Trained(examples.labels, share_sent)

    def test(self, share: float, target: Target) -> Sample:
        self._ask(Drawn(testing=share))
        sample = self._guessed(self._labelled(f"place < {share!r}d"), Rule())
        sample = sample.selectExpr("place", f"coalesce(truth, {FAILED}) as truth", "guessed.guess", "guessed.margin")
        # Where a yes is rare the sample is large, and all that matters of the other rows is their highest scores.
        score = F.expr(f"if(guess = {YES}, margin, -margin)")
        found = self._workspace.collect(sample.orderBy(F.col("truth") != YES, score.desc()).limit(_MOST_SAMPLE_ROWS))
        places, truths, guesses, margins = np.array(found, float).reshape(-1, 4).T
        lowest = scores(guesses, margins)[-1] if len(found) == _MOST_SAMPLE_ROWS else math.nan
        order = np.argsort(places)
        left_out = -math.inf if math.isnan(lowest) else lowest
        return Sample(truths[order].astype(int), guesses[order].astype(int), margins[order], left_out)

    def finish(self, rule: Rule) -> Result:
        """Returns the call's result.

        The model gets the rows that the rule leaves undecided. An answer that is stored beats a guess.
        """
        runner = self._runner
        (part,) = self._requests.parts
        if not (self._trained_on or self.settled_rows):
            runner.resolve(self._requests)
            return runner.attach(self._rows, [decided_by("model", runner.answers(self._requests, part))])
        rest = self._requests.frame.where(f"request is not null and not {self._was_asked}")
        label = f"{UNDECIDED}"
        if self._trained_on:
            logger.info("The classifier reads the remaining rows.")
            rest = self._guessed(rest, rule)
            label = f"if(seed is null, {UNDECIDED}, guessed.label)"
        rest = self._workspace.keep(
            rest.selectExpr("*", f"coalesce(settled, {label}) as label").drop("input", "guessed")
        )
        guessed = rest.where(f"label != {UNDECIDED}")
        self.requests_avoided, new = self._workspace.totals(guessed, all="count(*)", new="count_if(settled is null)")
        runner.resolve(self._requests, rest.where(f"label = {UNDECIDED}"))
        if new and runner.store.keeps_notes:
            labels = guessed.select(*IDENTITY, "label").hint("merge")
            promised = self._requests.frame.where("seed is not null").join(labels, list(IDENTITY), "left")
            runner.store.add_notes(part, promised.select(self._subject, F.expr(f"coalesce(label, {UNDECIDED}) note")))
        guess = columns.empty_details(self._recipe).withField("value", self._labels[F.col("label")])
        guesses = guessed.select(*IDENTITY, guess.withField("reused", F.col("settled").isNotNull()).alias("answer"))
        answers = decided_by("model", runner.answers(self._requests, part))
        return runner.attach(self._rows, [answers.unionByName(decided_by("classifier", guesses))])

    def _with_settled_labels(self) -> DataFrame:
        """Returns the requests with `settled`: an earlier call's guess, or UNDECIDED if it asked the model."""
        store = self._runner.store
        requests = self._requests
        noted = store.with_notes(requests.parts[0], requests.frame.select("*", self._subject), requests.count)
        changes = {"settled": F.col("note").cast("int"), "seed": F.when(F.col("note").isNull(), F.col("seed"))}
        frame = noted.withColumns(changes).drop("subject", "note")
        if "stored" in frame.columns:  # else no call has come before
            frame = self._workspace.keep(frame)
            self.settled_rows = self._workspace.totals(frame, rows="sum(if(settled is null, 0, rows))").rows or 0
        return frame

    @property
    def _was_asked(self) -> str:
        """SQL for whether a request has been sent. It is sent for all of its rows as soon as one of them is drawn."""
        is_drawn = f"place >= {1 - self._asked.training!r}d or place < {self._asked.testing!r}d"
        return f"(size({_places(is_drawn)}) > 0)"

    def _ask(self, drawn: Drawn) -> None:
        """Has the model label the drawn rows that it has not been asked about yet."""
        before = self._asked
        was_asked = self._was_asked
        self._asked = Drawn(max(before.training, drawn.training), max(before.testing, drawn.testing))
        if self._asked != before:
            self._runner.resolve(self._requests, self._requests.frame.where(f"{self._was_asked} and not {was_asked}"))

    def _labelled(self, is_drawn: str) -> DataFrame:
        """Returns a row for each drawn row, with its `place`, its `input` and the number of the model's label as
        `truth`.
        """
        (part,) = self._requests.parts
        drawn = self._requests.frame.selectExpr(*IDENTITY, "input", f"explode({_places(is_drawn)}) as place")
        truth = F.call_function("array_position", self._labels, F.col("answer.value")) - 1
        answers = self._runner.answers(self._requests, part).select(*IDENTITY, truth.alias("truth"))
        return drawn.join(answers.hint("merge"), list(IDENTITY), "left")

    def _guessed(self, rows: DataFrame, rule: Rule) -> DataFrame:
        model = self._classifier
        assert model

        def guess(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
            for batch in batches:
                guesses, margins = model.guess(batch.tolist() if batch.dtype == object else _texts(batch))
                yield pd.DataFrame({"guess": guesses, "margin": margins, "label": rule.decide(guesses, margins)})

        udf = pandas_udf(guess, "guess int, margin double, label int")  # type: ignore[call-overload]
        return rows.withColumn("guessed", udf.asNondeterministic()("input"))


def _places(is_drawn: str) -> str:
    """Returns SQL for those places of a request's rows that meet a condition. Each row is drawn by itself."""
    place = "shiftrightunsigned(xxhash64(seed, int(draw + number)), 11) / 9007199254740992d"
    numbers = f"sequence(first, least(rows, first + {_PLACES_AT_ONCE - 1}))"
    some = f"filter(transform({numbers}, number -> {place}), place -> seed is not null and ({is_drawn}))"
    return f"flatten(transform(sequence(1, rows, {_PLACES_AT_ONCE}), first -> {some}))"


def _seed(df: DataFrame, recipe: Recipe) -> Column:
    """Returns the seed of a row's place in the samples, or null for a row that will fail for a null field."""
    fields = plan.field_columns(df, recipe)
    is_whole = F.lit(True)
    if "null_as" not in recipe.options:
        for field in fields:
            is_whole &= field.isNotNull()
    return F.when(is_whole, F.xxhash64(inputs.request(recipe, fields, recipe.option_columns)))


def _texts(batch: pd.Series[Any]) -> list[str | None]:
    return [text if isinstance(text, str) else None for text in batch.tolist()]


def classifier_input(df: DataFrame, recipe: Recipe, features: Column | str | None) -> Column:
    if features is None:
        if not recipe.fields or recipe.image_columns:
            raise ConfigError("The classifier cannot read images. Pass features= a column of their embeddings.")
        starts = [F.substring(field.cast("string"), 1, _LONGEST_TEXT) for field in plan.field_columns(df, recipe)]
        # Going through Java's strings replaces bytes that are not UTF-8, which pandas would refuse.
        return F.regexp_replace(F.substring(F.concat_ws("\n", *starts), 1, _LONGEST_TEXT), "^", " ")
    return inputs.vectors_of(df, features)
