from spark_llm.operators.summarize import recipes
from spark_llm.operators.summarize.recipes import OF_A_PART, PartRecipe
from tests.support import mock_server
from tests.unit.answering import answered, recipe_for


def test_the_model_gets_the_current_wording_and_the_row_keeps_the_one_in_its_key(monkeypatch):
    monkeypatch.setitem(recipes.FOR_THE_MODEL, OF_A_PART, " BETTER ")
    recipe = recipe_for("{prompt}").as_a(PartRecipe, chunk_tokens=100, wording=f"{OF_A_PART}Sum up.")
    with mock_server(lambda body, earlier: "Fine.") as server:
        answered(recipe, server.url, [[[f"A text that quotes{OF_A_PART}itself.{OF_A_PART}Sum up."]]])
    assert server.bodies[-1]["messages"][-1]["content"] == f"A text that quotes{OF_A_PART}itself. BETTER Sum up."
