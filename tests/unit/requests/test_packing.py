import asyncio

from hypothesis import given
from hypothesis import strategies as st

from spark_llm.requests.text.packing import pack


async def words(text):
    return len(text.split())


async def characters(text):
    return len(text)


@given(st.lists(st.text("ab .\n\u65e5", max_size=200), min_size=1, max_size=30), st.integers(4, 60))
def test_every_character_comes_once_in_order_and_every_chunk_fits(texts, budget):
    chunks = asyncio.run(pack(texts, budget, characters, "|"))
    assert "".join(chunks).replace("|", "") == "".join(texts)
    assert max(map(len, chunks)) <= budget


def test_rows_stay_whole_chunks_are_well_filled_and_a_long_text_is_cut_between_sentences():
    rows = [f"row {number} of the table" for number in range(1000)]
    chunks = asyncio.run(pack(rows, 200, words))
    assert ([row for chunk in chunks for row in chunk.split("\n\n")], len(chunks) < 30) == (rows, True)
    assert {chunk[-7:] for chunk in asyncio.run(pack(["One more sentence ends. " * 100], 50, words))} == {" ends. "}
