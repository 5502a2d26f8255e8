"""One call of a verb: it reads the rows once, answers requests as often as it needs, and attaches the answers once."""

from __future__ import annotations

import itertools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from spark_llm.checkpoint.executor_store import Store
from spark_llm.checkpoint.store import CheckpointStore, Place
from spark_llm.display import counted, duration
from spark_llm.errors import ConfigError, OverMaxRequests, SparkLLMError, as_raised_in_task, unwrap
from spark_llm.execution import plan
from spark_llm.execution.outcome import Outcome, Result, Verdicts
from spark_llm.execution.sending import Sending
from spark_llm.log import logger
from spark_llm.requests.frames import columns, corrections, inputs
from spark_llm.requests.frames.columns import IDENTITY, RECORD
from spark_llm.requests.frames.parts import Part, parts_of
from spark_llm.requests.options import Options
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.driver.backends import Backend
from spark_llm.spark import jobs
from spark_llm.spark.frames import sql_row_hash, union
from spark_llm.spark.workspace import SMALL_BYTES, Workspace
from spark_llm.stats import OF_THE_SERVERS, CallReport, Counts

CHANGED = (
    "The input gave other rows when Spark had to read it again: it was changed during the call, or it is not the same "
    "each time. Write it to a table of its own first, then make the call on that."
)
_MISSING = (
    "Answers that this call committed cannot be read back from the checkpoint. Check that every node sees the same "
    "folder and that nothing deletes from it, then make the same call again."
)
_COPY_IS_LOST = "CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND"
_TRIES_AT_THE_RESULT = 4
BYTES_A_ROW = 300
# Spark Connect takes a plan of fewer than 50 steps, the user's included, so no plan may deepen with each part.
_JOINS_IN_A_PLAN = 12


@dataclass(frozen=True)
class CallSettings:
    """The arguments that every verb over a whole table has."""

    checkpoint: str | None = None
    checkpoint_interval: float = 180.0
    max_requests: int | None = None
    is_unasked: bool = False
    """Whether the checkpoint is one that the user has not asked for. It reuses only what is provably the same."""
    retry_errors: bool = False


@dataclass(frozen=True)
class Checksum:
    rows: int
    hashes: int


@dataclass(frozen=True)
class Rows:
    """A copy of the input, as `plan.keyed` gives it."""

    frame: DataFrame
    names: Sequence[str]
    parts: Mapping[str, Part]
    """By the name of the new column."""
    extras: Sequence[str]
    row_hash: str
    checksum: Checksum = Checksum(0, 0)
    """A small stage's rows are not counted, and keep this default."""
    typical_bytes: float = 0
    """The size of the first part's request that a random byte belongs to."""


@dataclass(frozen=True)
class Requests:
    """The distinct requests of some rows."""

    frame: DataFrame
    """`part`, IDENTITY, the `rows` that it stands for, their extras, and its `request` or its `stored` record."""
    parts: Sequence[Part]
    count: int
    rows: int
    load: plan.Load


@dataclass(frozen=True)
class Stage:
    """Rows that a verb asks about on its way to a result. A later stage reuses their answers."""

    rows: DataFrame
    recipe: Recipe
    column: str = "_spark_llm_answer"
    """The name under which each row gets its `details`."""
    counts_as_rows: bool = True
    """False for rows that are not the user's, such as a document's chunks. Their tokens count all the same."""
    most_bytes: int | None = None
    """A bound on the size of the requests, where the verb knows one. A small stage then takes one job fewer."""


@dataclass(frozen=True)
class Answered:
    frame: DataFrame
    """A stage's rows, with their `details` in a last column."""
    rows: int
    """How many of them had a prompt."""


@dataclass(frozen=True)
class Tally:
    """What a call adds to `stats()`."""

    counts: Counter[str]
    rows_without_request: int = 0
    """Those that are not reused although no request was theirs: they failed before, or were paid for in parts."""


class Runner:
    """Use it in a `with` block, whose end frees its copies and cancels any of its jobs that still run."""

    def __init__(self, spark: SparkSession, backend: Backend, settings: CallSettings, about: Mapping[str, Any]) -> None:
        """Prepares a call. `about` describes the call for a checkpoint's list of tasks."""
        self._spark = spark
        self._backend = backend
        self._settings = settings
        self._about = about
        self._call = secrets.token_hex(6)
        self._began = time.monotonic()
        self._held = ExitStack()
        self._sent_aside = 0
        self._stages: list[Part] = []
        self._is_open = False
        self._report: CallReport | None = None

    def __enter__(self) -> Runner:
        try:
            self._open()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._held.__exit__(None if error is None else type(error), error, None)
        if ours := unwrap(error):
            raise ours from None
        if error and jobs.LACKS_OUR_MODULE.search(str(error)):
            raise ConfigError(jobs.other_release("An executor has another release of spark_llm")) from error
        if error and _COPY_IS_LOST in str(error):
            raise SparkLLMError(
                "The executors that held this call's answers were lost. Make the call again with checkpoint=, which "
                "keeps them outside the cluster."
            ) from error

    def _open(self) -> None:
        self._held.enter_context(jobs.cancelled_on_error(self._spark))
        self.deployment = self._backend.deployment(self._spark)
        self.workspace = Workspace(self._spark, self._held)
        monitor, settings = self._backend.monitor(), self._settings
        self._before = Counter(monitor.counts.total)
        self.store = Store(self.workspace, self._call)
        if settings.checkpoint is not None:
            place = Place(settings.checkpoint, settings.checkpoint_interval, settings.is_unasked, settings.retry_errors)
            self.store = CheckpointStore(self.workspace, self._call, place, self.deployment, self._about)
        self.verdicts = Verdicts(self.workspace, self.store)
        self._sending = Sending(self.workspace, self.store, self.deployment, monitor, self._call)
        self._is_open = True

    def answer(self, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        """Runs all the steps, for a verb that sends each row once."""
        rows = self.read(df, recipes)
        self.resolve(requests := self.requests(rows))
        return self.attach(rows, [self.answers(requests, part) for part in requests.parts])

    def ask(self, stage: Stage) -> Answered:
        """Gets an answer for each of a stage's rows, from the store or else from the model."""
        recipes = {stage.column: stage.recipe}
        if stage.most_bytes is not None and stage.most_bytes < SMALL_BYTES:
            rows = self._copied(stage.rows, recipes)
        else:
            rows = self.read(stage.rows, recipes)
        self.resolve(requests := self.requests(rows), counts_as_rows=stage.counts_as_rows)
        self._stages += requests.parts
        return Answered(self.answered(rows, requests, stage.column), requests.rows)

    def answered(self, rows: Rows, requests: Requests, column: str) -> DataFrame:
        """Returns rows of one part whose requests have been resolved, with their `details` in a last column."""
        (part,) = requests.parts
        frame = self.joined(rows, [self.answers(requests, part)])
        changed = F.raise_error(as_raised_in_task(SparkLLMError(CHANGED)))
        answer = F.when(F.col("is_missing"), changed).otherwise(F.col(part.name("answer")))
        return frame.select(*(f"c{at}" for at in range(len(rows.names))), answer).toDF(*rows.names, column)

    def read(self, df: DataFrame, recipes: Mapping[str, Recipe], extras: Mapping[str, Column] | None = None) -> Rows:
        """Copies the input, since rand() or an unordered limit would give other rows a second time.

        `extras` are more columns of each request, named by the caller.
        """
        rows = self._copied(df, recipes, extras)
        parts = list(rows.parts.values())
        first_size = f"double(octet_length({parts[0].name('request')}))"
        found = self.workspace.totals(
            rows.frame,
            rows="count(*)",
            hashes=f"sum({rows.row_hash})",
            size=" + ".join(f"sum(octet_length({part.name('request')}) + {BYTES_A_ROW})" for part in parts),
            typical=f"try_divide(sum(pow({first_size}, 2)), sum({first_size}))",
        )
        self.workspace.fit_to(found.size or 0, self.deployment.capacity.slots)
        return replace(rows, checksum=Checksum(found.rows, found.hashes or 0), typical_bytes=found.typical or 0)

    def _copied(self, df: DataFrame, recipes: Mapping[str, Recipe], extras: Mapping[str, Column] | None = None) -> Rows:
        """Returns a copy that is made at its first use, and has not been measured."""
        parts = parts_of(recipes, self._identity_for)
        frame = self.workspace.keep(plan.keyed(df, parts, self.store.earlier_keys, extras), is_users_query=True)
        own = [f"c{at}" for at in range(len(df.columns))]
        row_hash = sql_row_hash(frame, [*own, *(name for part in parts for name in part.identity)])
        return Rows(frame, df.columns, dict(zip(recipes, parts, strict=True)), list(extras or ()), row_hash)

    def requests(self, rows: Rows) -> Requests:
        """Merges equal rows, and looks each up in the store."""
        workspace, parts, identity = self.workspace, list(rows.parts.values()), ["part", *IDENTITY]
        each = plan.stacked(rows.frame, parts, [*IDENTITY, "request"], rows.extras)
        aggregates = ["count(*) as rows", "first(request) as request", *(f"min({one}) as {one}" for one in rows.extras)]
        frame = each.groupBy(*identity).agg(*map(F.expr, aggregates))
        if found := [one for part in parts if (one := self._stored(rows, part)) is not None]:
            frame = frame.join(union(found).hint("merge"), identity, "left")
            frame = plan.without_answered(frame, parts)
        frame = workspace.keep(plan.with_blocks(frame))
        count, asked, *measures = workspace.totals(frame, count="count(*)", rows="sum(rows)", **plan.MEASURES)
        return Requests(frame, parts, count, asked or 0, plan.Load.of(*measures))

    def _stored(self, rows: Rows, part: Part) -> DataFrame | None:
        names = [name for name in (*IDENTITY, "earlier_keys") if part.name(name) in rows.frame.columns]
        wanted = rows.frame.selectExpr(*(f"{part.name(name)} as {name}" for name in names))
        found = self.store.lookup(part, wanted, rows.checksum.rows)
        earlier = [new for one in self._stages if one.task == part.task for new in self.store.committed(one)]
        if earlier:
            new = union([records.select(*RECORD) for records in earlier])
            if found is not None:
                new = found.unionByName(new.join(found.hint("merge"), list(IDENTITY), "left_anti"))
            found = new
        if found is None:
            return None
        return found.selectExpr(f"{part.number} as part", *IDENTITY, f"struct({', '.join(RECORD)}) as stored")

    def check_max_requests(self, more: int) -> None:
        """Raises OverMaxRequests if the call may not send so many more."""
        sent, limit = self._sending.sent.requests, self._settings.max_requests
        if more and limit is not None and sent + more > limit:
            so_far = f", after the {sent:,} that it has sent" if sent else ""
            raise OverMaxRequests(
                f"The call needs {counted(more, 'more request' if sent else 'request')}{so_far}, and "
                f"max_requests={limit}. Raise that, or find out with llm.estimate() why there are so many."
            )

    def resolve(self, requests: Requests, some: DataFrame | None = None, *, counts_as_rows: bool = True) -> None:
        """Sends the requests that have no answer: all of them, or those among `some` rows of their frame."""
        load, sent = requests.load, self._sending.sent.requests
        if some is not None and load.requests:
            load = plan.Load.of(*self.workspace.totals(some, **plan.MEASURES))
        if not load.requests:
            return
        self.store.explain(requests.parts, load.requests)
        self.check_max_requests(load.requests)
        if not sent and self._settings.checkpoint is None and self.workspace.cluster.can_resize:
            logger.warning(
                "This cluster can shrink, and without a checkpoint the answers live only on its executors. "
                "Pass checkpoint=, or write the result out at once."
            )
        self.store.prepare(requests.parts)
        unanswered = (requests.frame if some is None else some).where("request is not null")
        # An executor's cache would give the reply that has failed again.
        self._sending.send(unanswered, load, requests.parts, may_use_cache=not self._settings.retry_errors)
        if not counts_as_rows:
            self._sent_aside += self._sending.sent.requests - sent

    def answers(self, requests: Requests, part: Part) -> DataFrame:
        """Returns IDENTITY, and the `details` as `answer`, for each request of a part that has an answer so far."""
        return self.as_details(corrections.corrected(self.records(requests, part), part.recipe), part.recipe)

    def as_details(self, records: DataFrame, recipe: Recipe) -> DataFrame:
        return records.select(*IDENTITY, columns.details(recipe, self.store.open_calls()).alias("answer"))

    def records(self, requests: Requests, part: Part) -> DataFrame:
        """Returns the record of each request of a part that has one so far, and whether it `is_stored`."""
        records = [new.selectExpr(*RECORD, "false as is_stored") for new in self.store.committed(part)]
        if "stored" in requests.frame.columns:
            stored = requests.frame.where(f"part = {part.number} and stored is not null")
            records.append(stored.selectExpr("stored.*", "true as is_stored"))
        if not records:
            nulls = [f"cast(null as {kind}) as {name}" for name, kind in RECORD.items()]
            records.append(self._spark.range(0).selectExpr(*nulls, "false as is_stored"))
        return union(records)

    def failure(self, recipe: Recipe, error: Column, subject: Column) -> Column:
        """Returns the `details` of a failure that is no one request's. `subject` names it alike on every night."""
        origin = F.struct(F.lit(self._call).alias("call"), subject.alias("subject"))
        return columns.empty_details(recipe).withField("error", error).withField("origin", origin)

    def joined(self, rows: Rows, answers: Sequence[DataFrame]) -> DataFrame:
        """Returns the input's columns, each part's answer_N, the row's `hash`, and whether an answer `is_missing`."""
        parts, workspace = list(rows.parts.values()), self.workspace
        own = [f"c{at}" for at in range(len(rows.names))]
        is_asked = [f"{part.name('request')} != '{inputs.NO_VALUES}' as {part.name('is_asked')}" for part in parts]
        identities = [name for part in parts for name in part.identity]
        hashed = [f"{rows.row_hash} as hash"]
        with_details = [part for part in parts if part.recipe.options.get("details")]
        if with_details:
            hashed.append("monotonically_increasing_id() as position")
        frame = rows.frame.selectExpr(*own, *identities, *is_asked, *hashed)
        for part, found in zip(parts, answers, strict=True):
            if part.number and part.number % _JOINS_IN_A_PLAN == 0:
                frame = workspace.keep(frame)
            renamed = [f"{name} as {part.name(name)}" for name in (*IDENTITY, "answer")]
            found = found.selectExpr(*renamed, f"true as {part.name('is_found')}")
            if part in with_details:
                found = _with_payers(found, rows.frame.selectExpr(*part.identity, *hashed), part)
                frame = _joined_to(frame, found, part).withColumn(
                    part.name("answer"), _reused_by_duplicates(part, found)
                )
            else:
                frame = _joined_to(frame, found, part)
        lacking = ", ".join(f"{part.name('is_asked')} and {part.name('is_found')} is null" for part in parts)
        is_missing = f"array_contains(array({lacking}), true) as is_missing"
        return frame.selectExpr(*own, *(part.name("answer") for part in parts), "1 as weight", "hash", is_missing)

    def attach(
        self,
        rows: Rows,
        answers: Sequence[DataFrame],
        *,
        rows_without_request: int = 0,
        counts: Mapping[str, str] | None = None,
    ) -> Result:
        """Finishes a call that adds columns. `answers` has a frame for each part; see also Tally and `finish`."""

        def tally(outcomes: Sequence[Outcome]) -> Tally:
            return Tally(sum((outcome.counts for outcome in outcomes), Counter()), rows_without_request)

        new = {name: (part, part.recipe.options) for name, part in rows.parts.items()}
        return self.finish(self.joined(rows, answers), rows.names, new, rows.checksum, tally, counts)

    def finish(
        self,
        frame: DataFrame,
        names: Sequence[str],
        new: Mapping[str, tuple[Part, Options]],
        seen: Checksum,
        tally: Callable[[Sequence[Outcome]], Tally],
        counts: Mapping[str, str] | None = None,
    ) -> Result:
        """Secures a frame as `joined` gives it, checks that it stands for the rows that were read, and counts.

        `counts` are the verb's own figures for `stats()`, as aggregates in SQL.
        """
        aggregates = {"rows": "sum(weight)", "hashes": "sum(hash)", "missing": "count_if(is_missing)", **(counts or {})}
        for number, (_, options) in enumerate(new.values()):
            answer = f"answer_{number}"
            if not options.get("details"):  # the text would be there twice
                frame = frame.withColumn(answer, F.col(answer).dropFields("text", "reasoning"))
            has_guesses = "decided_by" in frame.schema[answer].dataType.names  # type: ignore[attr-defined]
            aggregates[answer] = Outcome.aggregates(answer, options, has_guesses=has_guesses)
        secured, found = self.secure(frame, **aggregates)
        if Checksum(found.rows or 0, found.hashes or 0) != seen:
            raise SparkLLMError(CHANGED)
        if found.missing:
            raise SparkLLMError(CHANGED if self._settings.checkpoint is None else _MISSING)
        answers = dict(zip((f"answer_{number}" for number in range(len(new))), new.values(), strict=True))
        outcomes = [
            self.verdicts.without_accepted(Outcome.of(found[answer], options), secured, answer, part, options)
            for answer, (part, options) in answers.items()
        ]
        own_counts, usual = Counter({name: found[name] or 0 for name in counts or ()}), tally(outcomes)
        self.conclude(outcomes, Tally(Counter({**usual.counts, **own_counts}), usual.rows_without_request))
        shown = secured.withColumns({answer: F.col(answer).dropFields("origin") for answer in answers})
        return Result(shown, names, {name: options for name, (_, options) in new.items()}, outcomes, counts=own_counts)

    def part_of(self, recipe: Recipe) -> Part:
        (part,) = parts_of({"answer": recipe}, self._identity_for)
        return part

    def _identity_for(self, recipe: Recipe) -> str:
        return self.store.earlier_identity(recipe) or self.deployment.info.identity

    def secure(self, frame: DataFrame, **aggregates: str) -> tuple[DataFrame, Row]:
        """Returns a copy that outlasts the call, and aggregates over it in SQL."""
        for tries in itertools.count(1):
            try:
                secured = self.store.secure(frame)
                found = self.workspace.totals(secured, **aggregates)
                break
            except Exception as error:
                if _COPY_IS_LOST not in str(error) or tries == _TRIES_AT_THE_RESULT:
                    raise
        return secured, found

    def conclude(self, outcomes: Sequence[Outcome], tally: Tally) -> None:
        """Closes the store, and puts the call's counts right.

        Tasks count only what they send, twice if Spark runs them again, and not at all if they cannot be heard.
        """
        self.store.close()
        monitor, sent = self._backend.monitor(fresh=True), self._sending.sent
        reported_by_tasks = Counter(monitor.counts.by_call.get(self._call))
        counted_in_result = Counter(tally.counts)
        with_request = (
            counted_in_result["rows"]
            - counted_in_result["skipped"]
            - counted_in_result["classifier_rows"]
            - tally.rows_without_request
        )
        sent_for_rows = sent.requests - self._sent_aside
        counted_in_result["reused_rows"] += max(0, with_request - sent_for_rows) + min(sent.cached, sent_for_rows)
        for name, tokens in (("prompt_tokens", sent.prompt_tokens), ("completion_tokens", sent.completion_tokens)):
            counted_in_result[name] = (
                reported_by_tasks[name]
                if reported_by_tasks["rows"] >= sent.requests
                else max(reported_by_tasks[name], tokens)
            )
        names = {*counted_in_result, *reported_by_tasks}.difference(OF_THE_SERVERS)
        examples = dict(outcome.example for outcome in outcomes if outcome.example)
        monitor.add_counts(
            Counts({name: counted_in_result[name] - reported_by_tasks[name] for name in names}, {}, examples)
        )
        monitor.progress.update(now=True, is_lazy=False)
        report = self._report = self._report_of(counted_in_result, sent.requests - sent.cached)
        monitor.rows_of_last_summary = report.rows
        say = logger.warning if report.errors or report.lost_servers else logger.info
        say("Done in %s. %s", duration(report.seconds), report)

    def report(self) -> CallReport:
        """Returns what the call has done. If it has not concluded, that is what its tasks have told the driver."""
        if self._report:
            return self._report
        if not self._is_open:
            return CallReport(verb=self._about["verb"], seconds=time.monotonic() - self._began)
        counts = Counter(self._backend.monitor(fresh=True).counts.by_call.get(self._call))
        sent = self._sending.sent
        counts |= Counter(
            rows=sent.requests, prompt_tokens=sent.prompt_tokens, completion_tokens=sent.completion_tokens
        )
        requests = max(sent.requests - sent.cached, counts["rows"] - counts["reused_rows"] - counts["skipped"])
        return self._report_of(counts, requests)

    def _report_of(self, counts: Mapping[str, int], requests: int) -> CallReport:
        monitor, deployment = self._backend.monitor(), self.deployment
        meanwhile = Counter(monitor.counts.total) - self._before
        stats = monitor.stats({**counts, **{name: meanwhile[name] for name in OF_THE_SERVERS}})
        seconds = time.monotonic() - self._began
        gpus = deployment.gpus_a_server
        gpu_seconds = None if gpus is None else seconds * gpus * deployment.servers
        own = {"verb": self._about["verb"], "requests": requests, "seconds": seconds, "gpu_seconds": gpu_seconds}
        return CallReport(**{**vars(stats), **own, "history": ()})


def _joined_to(rows: DataFrame, answers: DataFrame, part: Part) -> DataFrame:
    return rows.join(answers.hint("merge"), part.identity, "left")  # a broadcast would bring them to the driver


def _with_payers(answers: DataFrame, places: DataFrame, part: Part) -> DataFrame:
    """Adds `payer` to each request that several rows share: the least `hash` and `position` of those in `places`.

    Each step that the user's rows pass copies them, so a window over those would run out of heap on one huge row.
    """
    payer = F.min(F.struct("hash", "position")).alias(part.name("payer"))
    payers = places.groupBy(*part.identity).agg(payer, F.count("*").alias("rows")).where("rows > 1").drop("rows")
    return _joined_to(answers, payers, part)


def _reused_by_duplicates(part: Part, answers: DataFrame) -> Column:
    """Returns the part's `details`, in which only one of the rows that share a request has paid for it."""
    answer, payer = F.col(part.name("answer")), F.col(part.name("payer"))
    is_duplicate = payer.isNotNull() & (payer != F.struct("hash", "position"))
    if "decided_by" in answers.schema[part.name("answer")].dataType.names:  # type: ignore[attr-defined]
        is_duplicate &= answer["decided_by"] == "model"
    return answer.withField("reused", answer["reused"] | is_duplicate)
