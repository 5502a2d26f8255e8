from spark_llm.operators.udf.answer_store import AnswerStore
from spark_llm.transport.driver_link import Recall, Record


def test_a_full_store_drops_its_oldest_answers_and_still_knows_their_rows():
    store, keys = AnswerStore(most_bytes=5000), [b"%d" % number for number in range(100)]
    for key in keys:
        store.receive(Recall("query", "first", [key]))
        store.receive(Record("query", [(key, b"x" * 100, True)]))
    found = store.receive(Recall("query", "second", keys)).found
    assert [one.is_repeat for one in found] == [True] * 100
    assert (found[0].answer, found[-1].answer) == (None, b"x" * 100)
    assert sum(len(one.answer or b"") for one in found) <= 5000
    store.drop({"query"})


def test_the_first_answer_stands_and_each_payment_is_shown_once():
    store = AnswerStore()
    store.receive(Recall("query", "first", [b"key"] * 3))
    entries = [(b"key", b"yes", True), (b"key", b"no", True), (b"key", b"yes", False)]
    assert [one.answer for one in store.receive(Record("query", entries)).found] == [None, b"yes", b"yes"]
    found = store.receive(Recall("query", "second", [b"key"] * 3, counts_payers=True)).found
    assert [(one.answer, one.is_payer) for one in found] == [(b"yes", True), (b"yes", True), (b"yes", False)]
    store.drop({"query"})
