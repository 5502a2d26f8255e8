"""An embedder beside a chat model, on facts from published figures."""

from dataclasses import replace

import pytest

from spark_llm.serving.driver.checks.host_checks import check_hosts
from spark_llm.serving.executor.host.facts import ModelFacts
from spark_llm.serving.executor.host.run_folder import Claim
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import sizing
from spark_llm.serving.vllm.launch import Place, plan_launch
from spark_llm.spark.settings import ClusterSettings
from tests.unit.facts import A100, GIB, QWEN_14B, T4, host

MINI_LM = ModelFacts(config={"architectures": ["BertModel"]}, weight_bytes=90 << 20, is_sentence_model=True)
_SHAPE = {"num_hidden_layers": 28, "num_attention_heads": 16, "hidden_size": 1024, "head_dim": 128}
QWEN_EMBEDDING = ModelFacts(config={**QWEN_14B.config, **_SHAPE}, weight_bytes=int(1.1 * GIB), is_sentence_model=True)
SMALL_CHAT = replace(QWEN_EMBEDDING, is_sentence_model=False)
EMBEDDER, CHAT = ServerSpec("embedder"), ServerSpec("chat")


def started(spec, model, gpu=A100, **changes):
    """The errors of the checks, and else the share that the server takes."""
    facts = replace(
        host(gpus=(gpu,), engine={"architectures": ["BertModel", "Qwen2ForCausalLM"]}, **changes), model=model
    )
    errors = [one.message for one in check_hosts(ClusterSettings({}), spec, [facts]) if one.level == "error"]
    return errors or plan_launch(spec, facts, {}, Place("/run/e.sock", 0, 1, 0)).share


def claim(spec, share, gpu=A100):
    return Claim(spec.model, spec.key, "", "1", [gpu.uuid], share, 77, 0)


@pytest.mark.parametrize(
    ("model", "gpu", "share"), [(MINI_LM, A100, 0.03), (MINI_LM, T4, 0.12), (QWEN_EMBEDDING, A100, 0.1)]
)
def test_an_embedder_takes_what_its_weights_need_and_the_chat_model_the_rest(model, gpu, share):
    assert started(EMBEDDER, model, gpu) == share
    rest = started(CHAT, SMALL_CHAT, gpu, neighbours=(claim(EMBEDDER, share, gpu),))
    assert 0.9 <= rest + share <= 0.97


def test_a_chat_model_that_launches_first_leaves_room_for_an_embedder_that_has_been_started():
    wanted = sizing.pooling_bytes(EMBEDDER, replace(host(), model=QWEN_EMBEDDING))
    reserved = {EMBEDDER.key: wanted}
    share = started(CHAT, QWEN_14B, reserved=reserved)
    assert 0.8 < share < 0.9
    assert started(EMBEDDER, QWEN_EMBEDDING, reserved=reserved, neighbours=(claim(CHAT, share),)) == 0.1
    assert started(CHAT, QWEN_14B, reserved=reserved, neighbours=(claim(EMBEDDER, 0.1),)) >= share, "it counts once"


def test_an_embedder_after_a_chat_model_fits_in_what_is_left_or_is_told_to_start_first():
    beside = {"neighbours": (claim(CHAT, None),)}
    assert started(EMBEDDER, MINI_LM, replace(A100, free_bytes=6 * GIB), **beside) == 0.03
    (error,) = started(EMBEDDER, MINI_LM, replace(A100, free_bytes=GIB), **beside)
    assert "if you start it first" in error


def test_the_users_own_share_stands():
    assert started(ServerSpec("embedder", {"gpu_memory_utilization": 0.5}), MINI_LM) == 0.5
