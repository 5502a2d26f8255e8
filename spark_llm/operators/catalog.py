"""The verbs that `estimate` and the command line offer. A new verb is added here, and as a method in `verbs.py`."""

from __future__ import annotations

from spark_llm.execution.task import Task
from spark_llm.operators.batch.task import Batch
from spark_llm.operators.embed import Embed
from spark_llm.operators.extract.task import Extract
from spark_llm.operators.generate import Generate
from spark_llm.operators.labels.classify import Classify
from spark_llm.operators.labels.filter import Filter
from spark_llm.operators.matching.deduplicate import Deduplicate
from spark_llm.operators.matching.join import Join
from spark_llm.operators.summarize.task import Summarize

TASKS: dict[str, type[Task]] = {
    task.verb: task for task in (Generate, Embed, Extract, Classify, Filter, Join, Deduplicate, Summarize, Batch)
}
