"""The two indexes, and a task's reading of its cells."""

import random

import numpy as np
import pyarrow as pa
import pytest

from spark_llm.operators.matching.search import search_cells
from spark_llm.operators.matching.search.indexes import TextIndex, VectorIndex
from spark_llm.operators.matching.search.letters import Weights
from spark_llm.operators.matching.search.search_cells import hits_of_cells


def text_index(texts):
    return TextIndex([texts], Weights.learnt([texts]))


def best(texts, query, k=1):
    ((hits, _),) = search_cells.search(text_index(texts), [[query]], k, is_exact=True)
    return [texts[at] for at in hits.positions[0]], hits.similarities[0]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("DENON DP-29F", "Denon dp29f"),
        ("cafe creme", "Café Crème"),
        ("\uff41\uff42\uff43 12", "ABC 12"),
        ("北大", "北京大学"),
        ("東京タワー入場券", "東京タワー"),
        ("삼성", "삼성전자"),
        ("x", "X"),
        ("???", "???"),
    ],
)
def test_the_nearest_text_whatever_its_case_punctuation_or_script(query, wanted):
    texts = ["Denon dp300f", "清华园", "大阪城", "현대자동차", "y", "!!!", wanted]
    found, similarities = best(texts, query)
    assert found == [wanted]
    assert similarities[0] > 0


def test_a_list_is_filled_up_with_rows_that_share_nothing():
    found, similarities = best(["aaa", "bbb", "ccc", "kettle"], "kettle", k=3)
    assert found == ["kettle", "aaa", "bbb"]
    assert similarities.tolist() == pytest.approx([1.0002, 0, 0])  # an equal text gets a trifle more, to break ties


def found_share(index, queries, size=200):
    """Of the exact nearest, and the accuracy that the search reports."""
    batches = [queries[start : start + size] for start in range(0, len(queries), size)]
    results = list(search_cells.search(index, batches, 5, is_exact=False))[1:]
    found = np.concatenate([hits.similarities for hits, _ in results])
    truth = index.exact(index.encoded(queries[size:]), 5).similarities
    assert (found <= truth + 1e-5).all(), "a similarity must be the true one"
    return np.mean(found[:, 0] >= truth[:, 0] - 1e-5), results[-1][1]


def test_a_large_index_of_texts_is_searched_roughly_and_finds_the_nearest():
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshr", k=6)) for _ in range(500)]
    texts = [" ".join(rng.choices(words, k=10)) for _ in range(4000)]
    share, accuracy = found_share(text_index(texts), [text[10:-10] for text in texts[:600]])
    assert share >= 0.97
    assert accuracy.effort == 0


@pytest.mark.core
def test_a_search_of_vectors_tries_harder_where_they_have_no_close_neighbours():
    vectors, noise = np.split(np.random.default_rng(0).standard_normal((5000, 60), np.float32), [4000])
    index = VectorIndex([vectors])
    near_share, near = found_share(index, vectors[:1000] + 0.1 * noise)
    far_share, far = found_share(index, noise)
    assert min(near_share, far_share) >= 0.95
    assert near.effort == 0
    assert far is None or far.effort > 0
    _, own = found_share(index, vectors[:1000])
    assert own is None or own.effort > 0, "finding each query's own copy must not pass for accuracy"


def test_a_task_keeps_its_cells_apart_however_its_rows_are_cut():
    rows = [(1, 0, False, 10, b"apple"), (1, 0, True, 1, b"apples"), (1, 1, True, 2, b"in a cell without a shard")]
    rows += [(2, 0, False, 20, b"pear"), (2, 0, False, 21, b"\xff plum")]
    rows += [(2, 0, True, 100 + number, b"plums") for number in range(700)]
    table = pa.table(list(zip(*rows, strict=True)), ["scope_id", "cell", "is_query", "item", "value"])
    table = table.append_column("is_exact", pa.array([True] * len(rows)))
    for size in (1, 3, 1000):
        found = pa.Table.from_batches(hits_of_cells(Weights.learnt([["a"]]), 1, table.to_batches(size))).to_pydict()
        assert found["query"] == [1, *range(100, 800)]
        assert found["found"] == [[10], *[[21]] * 700]
