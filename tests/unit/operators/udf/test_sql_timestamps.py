import pytest

from spark_llm.operators.udf.sql_timestamps import _zone


@pytest.mark.parametrize(
    ("name", "seconds"), [("GMT+8", 28800), ("-0330", -12600), ("UTC+05:30", 19800), ("-00:44:30", -2670)]
)
def test_an_offset_is_read_as_spark_reads_it(name, seconds):
    assert _zone(name).utcoffset(None).total_seconds() == seconds
