"""Rows through a recipe to a server, without Spark."""

from spark_llm.execution.partition import answer_batches
from spark_llm.requests.answering import Answering
from spark_llm.requests.options import TextOptions, checked, names_of
from spark_llm.requests.text_recipes import check_together, parse_template, text_recipe
from spark_llm.serving.connectors import EndpointConnector
from spark_llm.serving.driver.backends import Defaults
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.transport.messages import Address


def recipe_for(template=None, thinking_model=Thinking.UNKNOWN, **options):
    check_together(given := checked(options, names_of(TextOptions), "udf"))
    return text_recipe(template and parse_template(template, given), given, Defaults(thinking_model))


def answered(recipe, url, batches, info=None, api_key=None, concurrency=16, conditions=None):
    def answering(transport):
        return Answering(recipe, transport, list, conditions)

    connector = EndpointConnector((Address(url, api_key=api_key),), None, concurrency, info)
    found = answer_batches(answering, connector, "test", batches, rows_per_request=recipe.rows_per_request)
    return [answer for batch in found for answer in batch]
