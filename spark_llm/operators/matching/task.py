"""What `join` and `deduplicate` share: a question about two rows, and the search for the pairs that get a yes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.display import counted
from spark_llm.errors import ConfigError
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import ColumnNames, Preview, Priced, Task, argument, check_share, first_prompts
from spark_llm.log import logger
from spark_llm.operators.labels import yes_or_no
from spark_llm.operators.labels.scoring import Scoring, calibrate_argument, confidence_argument, only_recipe
from spark_llm.operators.matching import labelled, learning, trial
from spark_llm.operators.matching.candidates import Candidates, whole_depth
from spark_llm.operators.matching.compared import SIDES, check_neighbours, check_packages
from spark_llm.operators.matching.judge import Judge, Pairing, Rule, Totals, log_odds_of_yes, probability_of
from spark_llm.operators.matching.likeness import PAIR
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.operators.matching.sides import Compared, read_sides
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.fixed_texts import refuse_fields_in
from spark_llm.requests.options import OF_FREE_ANSWERS, Flag, TextOptions, is_column, names_of, shown
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.requests.text_recipes import check_together, parse_template
from spark_llm.serving.driver.backends import Defaults

_EXAMPLE = "'A: {left.title}\\nB: {right.title}\\nAre A and B the same product?'"


@dataclass(frozen=True, kw_only=True)
class Matching(Task):
    keeps_failed_rows = False
    template_argument = "question"
    option_names = names_of(
        TextOptions, but=("choices", "schema", "details", "where", "images", "allowed_media_domains", *OF_FREE_ANSWERS)
    )

    template: str = argument(Flag(str, f"The question, such as {_EXAMPLE}.", "TEMPLATE"), spelt="prompt")
    confidence: float = confidence_argument()
    calibrate: bool | DataFrame = calibrate_argument()
    threshold: float = yes_or_no.threshold_argument()
    recall: float | None = argument(
        Flag(float, "Spare calls, and still find this share of the model's matches.", "SHARE"), None
    )
    candidates: int | None = argument(
        Flag(int, "How many similar rows to consider for each. Default: by size.", "N"), None
    )
    features: Any = argument(Flag(str, "A column of embeddings, by which to find candidates.", "NAME"), None)
    on: Any = argument(Flag(list, "Columns that must be equal.", "A,B"), None)
    trial: bool = argument(Flag(bool, "First try the model on a few pairs, and stop if it fails. Default: True."), True)

    @property
    def usual_candidates(self) -> int:
        return 20

    @property
    def wants_one(self) -> bool:
        """Whether one match is enough for a row."""
        return False

    @property
    @abstractmethod
    def further_costs(self) -> str:
        """What an estimate leaves out, as a sentence."""

    @abstractmethod
    def tables(self, df: DataFrame) -> Sequence[Compared]: ...

    @abstractmethod
    def matched(self, runner: Runner, df: DataFrame, judge: Judge) -> tuple[DataFrame, Sequence[str]]:
        """Returns the `rows` and the `names` of a Result, from the model's matches."""

    @abstractmethod
    def shown(self, result: Result) -> DataFrame: ...

    @property
    def scoring(self) -> Scoring:
        return yes_or_no.scoring(self.calibrate, self.threshold, None)

    @property
    def about(self) -> dict[str, Any]:
        return {"verb": self.verb, "template": self.template}

    def check(self) -> None:
        parse_template(self.template, self.options)
        check_together(self.options)
        check_share("confidence", self.confidence, may_be_whole=False)
        self.scoring.check()
        yes_or_no.check_threshold(self.threshold)
        check_share("recall", self.recall)
        if self.candidates is not None:
            check_neighbours("candidates", self.candidates)
        if not isinstance(self.trial, bool):
            raise ConfigError(f"trial must be True or False, not {shown(self.trial)}.")
        refuse_fields_in("system", self.options.get("system"), SIDES)
        for name, value in self.options.items():
            if is_column(value):
                raise ConfigError(f"{name} cannot be a Column here, since a request holds two rows.")
        for field in Template.parse(self.template).fields:
            if field.partition(".")[0] not in SIDES:
                raise ConfigError(
                    f"The question must say whose {field!r} it means: {{left.{field}}} or {{right.{field}}}."
                )
        for side in SIDES:
            if not self.names(side):
                raise ConfigError(f"The question names no column of the {side} row. Write it like {_EXAMPLE}.")

    def names(self, side: str) -> list[str]:
        """Returns the question's fields of one side."""
        return [field for field in Template.parse(self.template).fields if field.partition(".")[0] == side]

    def fields(self, df: DataFrame, side: str) -> list[Column]:
        """Returns the columns that the question reads of one side. The side alone stands for the whole row."""
        whole = F.struct(*(inputs.named(name) for name in df.columns if not name.startswith("_spark_llm")))
        paths = [name.partition(".")[2] for name in self.names(side)]
        return [inputs.column_of(df, path, f"The question ({side})") if path else whole for path in paths]

    def rows(self, df: DataFrame) -> DataFrame:
        """Returns some pairs as the question reads them, for checks and for a look at the prompts."""
        tables = self.tables(df)
        left, right = (
            table.df.select(*table.fields).toDF(*self.names(side))
            for side, table in zip(SIDES, (tables[0], tables[-1]), strict=True)
        )
        return left.limit(3).crossJoin(right.limit(1))

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        recipe = yes_or_no.recipe(self.template, self.options, defaults)
        self.scoring.check_server(recipe)
        return {"answer": recipe}

    def inputs(self) -> dict[str, tuple[str, ...] | None]:
        return {"df": self.paths("left")}

    def paths(self, side: str) -> tuple[str, ...]:
        """Returns the fields that one side's table must have."""
        return tuple(filter(None, (name.partition(".")[2] for name in self.names(side))))

    def respelt(self, tables: Sequence[ColumnNames]) -> Task:
        template, by_side = Template.parse(self.template), dict(zip(SIDES, (tables[0], tables[-1]), strict=True))
        fields = []
        for side, dot, path in (field.partition(".") for field in template.fields):
            fields.append(side + dot + (path and by_side[side].field(path)))

        def column(given: str) -> Any:
            """Respells a column. Between two tables, `a=b` is the left one's `a` with the right one's `b`."""
            if len(tables) == 1:
                return tables[0].column(given)
            own, _, other = given.partition("=")
            return tables[0].column(own), tables[1].column(other or own)

        on, features = self.on and list(map(column, self.on)), self.features and column(self.features)
        return replace(self, template=str(replace(template, fields=tuple(fields))), on=on, features=features)

    def preview(self, rows: DataFrame, recipe: Recipe, count: int, characters: int) -> Preview:
        headline = f"{counted(rows.count(), 'row')} would be matched for {{output}}. The prompts of some pairs:"
        return Preview(headline, first_prompts(self.rows(rows), recipe, count))

    def prepared(self, df: DataFrame, defaults: Defaults) -> tuple[DataFrame, dict[str, Recipe]]:
        recipes = super().prepared(df, defaults)[1]
        self.scoring.check_labelled_rows(only_recipe(recipes)[1])
        check_packages(df.sparkSession, self.features)
        return df, recipes

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        runner.workspace.expect_many_rounds()
        pairing, search, candidates = self._searched(runner, df)
        judge = self._judge(runner, only_recipe(recipes)[1], pairing, search, candidates)
        learns = (
            self.recall not in (None, 1) and candidates.count >= learning.LEAST_CANDIDATES and judge.rule.asks_the_model
        )
        if self.recall and learns:
            learning.Learning(runner.workspace, search, judge, candidates.pairs).find_matches(
                self.recall, self.confidence
            )
        else:
            judge.ask(candidates.pairs.select(*PAIR, "similarity"))
        candidates.look_further(judge, wants_one=self.wants_one)
        frame, names = self.matched(runner, df, judge)
        secured, _ = runner.secure(frame, rows="count(*)")
        for side in dict.fromkeys((pairing.left, pairing.right)):
            side.check_unchanged()
        totals = judge.totals()
        self._report(judge.rule, totals, candidates.count, has_promise=learns)
        runner.conclude([totals.outcome], totals.tally)
        result = Result(secured, names, {"answer": self.options}, [totals.outcome], needs_every_row=True)
        return replace(result, shown=self.shown(result))

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        pairing, _, candidates = self._searched(runner, df)
        advice = "A row here is a candidate pair. A further search for rows with many matches can add as many again."
        if self._has_trial(candidates):
            advice += f" The trial of the model adds {2 * trial.PAIRS} requests."
        advice += self.further_costs
        if self.recall not in (None, 1):
            advice += " recall= asks about only some of the candidates, and how many depends on the answers."
        pairs = pairing.with_fields(candidates.pairs.select(*PAIR))
        scoring = self._uncorrected if self.calibrate is True else self.scoring
        return replace(scoring.priced(runner, recipes, partial(super().priced, runner, pairs)), advice=advice)

    @property
    def _uncorrected(self) -> Scoring:
        """The scoring that gives the model's own probabilities, where any argument needs them."""
        return replace(self.scoring, calibrate=False, other_argument=self.scoring.argument_needing_probabilities)

    def _searched(self, runner: Runner, df: DataFrame) -> tuple[Pairing, Search, Candidates]:
        workspace, k = runner.workspace, self.candidates or self.usual_candidates
        left, right = read_sides(workspace, self.tables(df), k, runner.deployment.capacity.slots)
        for side in dict.fromkeys((left, right)):
            if side.partly_null and "null_as" not in self.options:
                logger.warning(
                    "%s has %s with a null in one of the question's fields, and their pairs will fail. To ask about "
                    "them, pass null_as=''.",
                    side.name,
                    counted(side.partly_null, "row"),
                )
        search = Search(workspace, left, right)
        candidates = Candidates(workspace, search, self.candidates or whole_depth(search) or k)
        return Pairing(left, right, *map(self.names, SIDES)), search, candidates

    def _has_trial(self, candidates: Candidates) -> bool:
        """Returns whether a model that fails the trial stops the call. At a threshold of 0, every pair is wanted."""
        is_wanted = self.trial and isinstance(self.calibrate, bool) and self.threshold > 0
        return is_wanted and candidates.count >= trial.LEAST_CANDIDATES

    def _judge(
        self, runner: Runner, given: TextRecipe, pairing: Pairing, search: Search, candidates: Candidates
    ) -> Judge:
        """Returns a judge whose rule follows from the labelled pairs, or else from a trial of the model."""
        recipe, threshold = self._uncorrected.corrected(runner, given), float(self.threshold)
        judge = Judge(runner, pairing, recipe, Rule(threshold), candidates.count)
        if not isinstance(self.calibrate, bool):
            judge.rule = labelled.rule_from_labels(
                runner, self.calibrate, recipe, self.scoring.synonyms, pairing, search, candidates.pairs, threshold
            )
            return judge
        tried = trial.Trial(runner, judge, candidates.pairs)
        may_stop = self._has_trial(candidates) and not tried.is_too_late
        is_needed = may_stop or (self.calibrate and candidates.count > 0)
        if is_needed and (bias := tried.run(may_correct=self.calibrate, may_stop=may_stop)):
            logger.info("The model leans towards %s. That is taken out.", "No" if bias > 0 else "Yes")
            judge.rule = Rule(threshold, probability_of(log_odds_of_yes() + bias))
        return judge

    def _report(self, rule: Rule, totals: Totals, candidates: int, *, has_promise: bool) -> None:
        summary = f"The search gave {counted(candidates, 'candidate')}."
        judged = "The model was asked about" if rule.asks_the_model else "The letters alone decided"
        summary += f" {judged} {counted(totals.pairs, 'pair')}."
        summary += f" Accepted: {totals.matches:,} of them ({totals.matches / max(1, totals.pairs):.0%})."
        if self.recall and has_promise:
            summary += (
                f" With confidence {self.confidence:g}, at least {100 * self.recall:g}% of the candidates that would "
                "be accepted were found."
            )
        logger.info("%s", summary)
