import asyncio
import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from spark_llm.operators.documents.spans import spans

PIECES = ["word", "a", "x" * 40, " ", "  ", "\n", "\n\n", ". ", "\u6f22\u5b57", "\u3002", "\U0001f600"]


def tokens_of(text):
    """Up to three letters are a token, and a word at the very start takes one more, as it may in a real tokenizer."""
    return len(re.findall(r"\w{1,3}|[^\w ]", text)) + text.startswith("word")


def cut(text, tokens, overlap):
    async def count(part):
        return tokens_of(part)

    return asyncio.run(spans(text, tokens, overlap, count))


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=150).map("".join), st.integers(8, 60), st.sampled_from([0, 0.1, 0.5]))
def test_no_chunk_is_over_the_limit_and_together_they_cover_all_but_white_space(text, tokens, share):
    found = cut(text, tokens, overlap := int(share * tokens))
    assert all(0 < tokens_of(text[start:end]) <= tokens for start, end in found)
    assert all(text[start:end] == text[start:end].strip() for start, end in found)
    covered = {at for start, end in found for at in range(start, end)}
    assert [sign for at, sign in enumerate(text) if at not in covered and not sign.isspace()] == []
    for (start, end), (next_start, next_end) in itertools.pairwise(found):
        assert (start < next_start, end < next_end) == (True, True)
        assert tokens_of(text[next_start:end]) <= overlap
    assert len(found) <= 1 or tokens_of(text.strip()) > tokens


def test_chunks_end_with_sentences_are_well_filled_and_overlap():
    text = " ".join(f"It is day {number}." for number in range(300))
    found = cut(text, 100, 20)
    assert all(text[start:end].startswith("It") and text[end - 1] == "." for start, end in found)
    assert all(10 <= tokens_of(text[start:end]) <= 20 for (_, end), (start, _) in itertools.pairwise(found))
    assert len(found) <= 1.3 * tokens_of(text) / 80


def test_a_text_too_long_for_one_request_is_counted_in_parts():
    longest = 0

    async def count(part):
        nonlocal longest
        longest = max(longest, len(part))
        return len(part) // 5

    text = ("word " * 199 + "end.\n") * 2500
    found = asyncio.run(spans(text, 5000, 0, count))
    assert (longest <= 1_000_000, "".join(text[start:end] + "\n" for start, end in found)) == (True, text)
