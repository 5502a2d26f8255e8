"""The verbs that `estimate` and the command line offer. A new verb is added here, and as a method in `verbs.py`."""

from __future__ import annotations

from spark_llm.operators.batch import Batch
from spark_llm.operators.classify import Classify
from spark_llm.operators.deduplicate import Deduplicate
from spark_llm.operators.embed import Embed
from spark_llm.operators.extract import Extract
from spark_llm.operators.filter import Filter
from spark_llm.operators.generate import Generate
from spark_llm.operators.join import Join
from spark_llm.operators.summarize import Summarize
from spark_llm.operators.task import Task

TASKS: dict[str, type[Task]] = {
    task.verb: task for task in (Generate, Embed, Extract, Classify, Filter, Join, Deduplicate, Summarize, Batch)
}
