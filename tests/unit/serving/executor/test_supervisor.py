import pytest

from spark_llm.serving.executor.engine.engine_log import FILE_BYTES, EngineLog
from spark_llm.serving.executor.engine.health import BENEFIT_OF_DOUBT, StallDetector


@pytest.mark.parametrize(
    ("tokens", "in_flight", "cores", "hung_after"),
    [
        (lambda t: 5, 1, 0, 10),
        (lambda t: t // 9, 1, 0, None),
        (lambda t: 5, 0, 0, None),
        (lambda t: 5, 1, 1, 10 * BENEFIT_OF_DOUBT),
    ],
    ids=["stalled", "slow", "idle", "spinning"],
)
def test_the_stall_detector_goes_by_progress(tokens, in_flight, cores, hung_after):
    detector, verdicts = StallDetector(0), []
    for now in range(200):
        detector.observe(now, {"generation_tokens": tokens(now)}, 0, in_flight, cores * now)
        verdicts.append(detector.is_hung(10))
    assert (verdicts.index(True) - 1 if any(verdicts) else None) == hung_after


def test_the_log_is_bounded_and_hides_secrets(tmp_path):
    source = tmp_path / "output"
    source.write_bytes(b"x" * (3 * FILE_BYTES) + b"\nToken hf_abcdefgh refused\n")
    log = EngineLog(tmp_path / "engine.log")
    log.follow(source.open("rb"), {"HF_TOKEN": "hf_abcdefgh"})
    log._reader.join()
    assert log.tail(1) == "Token [hidden] refused"
    assert [path.stat().st_size <= FILE_BYTES for path in tmp_path.glob("engine.log*")] == [True, True]
