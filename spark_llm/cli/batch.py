"""The results of `spark-llm batch`, as the lines of OpenAI's batch format."""

from __future__ import annotations

from pyspark.sql import Column
from pyspark.sql import functions as F


def as_line() -> Column:
    """The body is JSON already, and goes into the line as it is."""

    def members(*names: str) -> Column:
        return F.regexp_replace(F.to_json(F.struct(*names), {"ignoreNullFields": "false"}), r"\}\z", "")

    body = F.coalesce(F.regexp_replace("response.body", r"[\r\n]", ""), F.lit("null"))
    response = F.concat(members("response.status_code", "response.request_id"), F.lit(',"body":'), body, F.lit("}"))
    response = F.when(F.col("response").isNotNull(), response).otherwise("null")
    return F.concat(members("id", "custom_id", "error"), F.lit(',"response":'), response, F.lit("}"))
