"""Every example of the guide, on the simulated engine. scripts/guide.py runs them on real vLLM."""

import re

import spark_llm
from scripts.guide import EXAMPLE, GUIDE, with_outputs
from tests.support import ROOT, free_port, simulated

MODELS_COLUMNS = {
    *("answer", "capital", "continent", "vendor", "total", "field", "quote", "column", "start", "end", "kept"),
    *("value", "label", "p", "summary", "product", "mood", "best", "page"),
}
ROWS_ARE_THE_MODELS_CHOICE = (
    {"id", "review", "p"},
    {"a", "b"},
    {"title"},
    {"question", "answer"},
    {"answer", "file", "page"},
)


def beyond_taste(output):
    """A table's heading and the cells that no model decides. Of other lines, the first word and the counts of rows."""
    if not output.startswith("+"):
        return output.split()[0], re.findall(r"\d+ (?:to send|requests)|call: 0 tokens|\w+ is new", output)
    lines = [line for line in output.splitlines() if line.startswith("|")]
    heading, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    kept = [at for at, name in enumerate(heading) if name not in MODELS_COLUMNS]
    if not kept or set(heading) in ROWS_ARE_THE_MODELS_CHOICE:
        return heading, []
    return heading, sorted([row[at] for at in kept] for row in rows)


def test_every_example_runs_and_prints_what_the_page_shows_apart_from_the_models_words(spark, tmp_path, monkeypatch):
    def stand_in(spark, model, **settings):
        return simulated(spark, model, sim={"kind": "embedding" if "MiniLM" in model else "chat"}, **settings)

    def here(code):
        code = code.replace('"examples/', f'"{ROOT}/examples/').replace('"work/', f'"{tmp_path}/')
        return code.replace("8711", str(free_port()))

    def outputs(page):
        return [beyond_taste(output) for _, output in EXAMPLE.findall(page)]

    monkeypatch.setattr(spark_llm, "ServerManager", stand_in, raising=False)
    page = GUIDE.read_text()
    assert len(EXAMPLE.findall(page)) == page.count("```python")
    assert outputs(with_outputs(page, here)) == outputs(page)
