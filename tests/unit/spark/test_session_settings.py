from types import SimpleNamespace

from spark_llm.spark.session_settings import tuned


class Conf(dict):
    set, unset = dict.__setitem__, dict.__delitem__


def test_overlapping_calls_get_the_smallest_batch_and_the_last_puts_the_users_back():
    spark = SimpleNamespace(conf=Conf(batch="10000"))
    of_short_rows, of_documents = tuned(spark, {"batch": "2000", "new": "x"}), tuned(spark, {"batch": "2"})
    of_short_rows.__enter__()
    of_documents.__enter__()
    assert spark.conf["batch"] == "2"
    of_short_rows.__exit__(None, None, None)
    assert spark.conf == {"batch": "2"}
    with tuned(spark, {"batch": "500"}):
        of_documents.__exit__(None, None, None)
        assert spark.conf == {"batch": "500"}
    assert spark.conf == {"batch": "10000"}
