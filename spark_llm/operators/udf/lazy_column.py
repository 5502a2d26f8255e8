"""What a lazy UDF does in a Python worker."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pyspark import TaskContext

from spark_llm.errors import leaving_task, without_quotation
from spark_llm.execution.partition import answer_batches, query_of
from spark_llm.operators.udf.replay import MarkingRepeats, Replay, Use
from spark_llm.requests.answer import Answer
from spark_llm.requests.answering import Answering
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.connectors import Connector
from spark_llm.spark import spark_internals
from spark_llm.stats import ErrorRate
from spark_llm.transport.driver_link import TaskEnd


@dataclass(frozen=True)
class LazyColumn:
    recipe: Recipe
    connector: Connector
    call: str = field(default_factory=lambda: secrets.token_hex(6))

    def answers(
        self,
        use: Use,
        batches: Iterable[list[Any]],
        decode: Callable[[Any], list[Any]],
        check_value: Callable[[Any], object] | None = None,
    ) -> Iterator[list[Answer]]:
        """Yields each row's answer, and at the end raises if too many have failed. `check_value` raises RowError."""
        recipe = self.recipe
        replay = Replay(recipe, use, decode)
        answered = answer_batches(
            lambda transport: MarkingRepeats(Answering(recipe, transport, decode, check_value=check_value)),
            self.connector,
            self.call,
            replay.recalled(batches),
            rows_per_request=recipe.rows_per_request,
            flush=spark_internals.flush_worker_output,
            may_stop_early=lambda: replay.may_stop_early,
            adapter_of=replay.adapter_of if "adapter" in recipe.per_row else None,
        )
        rate = self._error_rate([])
        with leaving_task():
            for answers in map(replay.recorded, answered):
                rate += self._error_rate(answers)
                yield answers
            self._rate_to_check(rate, replay, use).check()

    def _error_rate(self, answers: list[Answer]) -> ErrorRate:
        samples = self.recipe.options.get("n") or 1
        failed = [answer for answer in answers if answer.error_kind or (answer.extras and answer.failures)]
        errors = sum(samples if answer.error_kind else len(answer.failures) for answer in failed)
        asked = samples * sum(not answer.is_skipped for answer in answers)
        example = without_quotation("{kind}: {message}".format(**failed[0].failures[0])) if failed else ""
        return ErrorRate(self.recipe.options.get("max_error_rate"), asked, errors, example, samples > 1)

    def _rate_to_check(self, own: ErrorRate, replay: Replay, use: Use) -> ErrorRate:
        """Returns the rate that this task must judge. A lazy UDF has no end but that of its tasks."""
        link = self.connector.link
        context = TaskContext.get()
        if link and context:
            task = query_of(context), context.stageId(), context.partitionId(), context.taskAttemptId()
            end = TaskEnd(self.call, *task, own, replay.new_rows, replay.repeated_rows, use.name)
            if rate := link.ask(end, ErrorRate):
                return rate
        # Without the driver, the job's bound holds only if each partition keeps to it.
        return ErrorRate() if replay.repeated_rows and not replay.new_rows else own
