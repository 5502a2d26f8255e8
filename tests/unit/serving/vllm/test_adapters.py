import json
from dataclasses import replace

import pytest

from spark_llm import ConfigError
from spark_llm.serving.driver.checks.host_checks import check_hosts
from spark_llm.serving.executor.host import adapters
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import identity
from spark_llm.serving.vllm.launch import Place, plan_launch
from spark_llm.spark.settings import ClusterSettings
from spark_llm.transport.messages import ServerInfo
from tests.unit.facts import host


def spec_of(given, **engine_args):
    return ServerSpec("m", {**engine_args, **adapters.as_engine_args(given, engine_args, "m")})


def saved(folder, rank, weights="w", **config):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, **config}))
    (folder / "adapter_model.safetensors").write_text(weights)
    return folder


def command(spec, **facts):
    place = Place("/run/e.sock", 0, 1, 0, adapter_rank=adapters.largest_rank(spec, {}))
    return " ".join(plan_launch(spec, host(**facts), {}, place).command)


def test_names_and_folders_are_all_that_vllm_needs(tmp_path):
    given = {"a": saved(tmp_path / "a", 4), "b": saved(tmp_path / "b", 8, rank_pattern={"q_proj": 24})}
    assert "--enable-lora --max-lora-rank 32 --max-loras 2 --max-cpu-loras 2" in command(spec_of(given))
    assert f"--lora-modules a={tmp_path}/a b={tmp_path}/b" in command(spec_of(given))
    assert "--max-loras 5 --max-cpu-loras 5" in command(spec_of(given, max_loras=5))
    many = {f"n{number}": saved(tmp_path / "large", 128) for number in range(20)}
    assert "--max-lora-rank 128 --max-loras 4 --max-cpu-loras 20" in command(spec_of(many))
    assert "lora" not in command(spec_of({}))


def test_on_a_cpu_the_last_place_stays_free_for_rows_without_an_adapter(tmp_path):
    many = {f"n{number}": saved(tmp_path / "a", 128) for number in range(20)}
    assert "--max-loras 21 --max-cpu-loras 21" in command(spec_of(many), gpus=(), engine={"version": "0.32.0+cpu"})


@pytest.mark.parametrize("path", ["/runs/lr=0.1/best", "/a,b", "org/tuned", "/with space"])
def test_any_path_keeps_its_name(path):
    assert adapters.listed(spec_of({"tuned": path})) == [{"name": "tuned", "path": path}]


@pytest.mark.parametrize(
    ("given", "engine_args", "message"),
    [
        (["a=/a"], {}, "must be a dict"),
        ({"a": None}, {}, "repository or a folder"),
        ({"a=b": "/a"}, {}, "without ="),
        ({"m": "/a"}, {}, "name of the model itself"),
        ({"a": "/a"}, {"lora_modules": ["b=/b"]}, "not in both"),
    ],
)
def test_a_mistake_is_named(given, engine_args, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(given, **engine_args)


def test_a_folder_that_holds_no_adapter_is_found_before_the_start(tmp_path):
    spec = spec_of({"a": saved(tmp_path / "a", 8), "b": tmp_path, "c": "/nowhere", "d": "org/tuned"})
    facts = replace(host(), adapters_without_config=adapters.without_config(spec))
    found = [one.message for one in check_hosts(ClusterSettings({}), spec, [facts]) if one.check == "adapters"]
    assert [message.split()[2] for message in found] == [str(tmp_path), "/nowhere"]


def test_an_adapter_has_a_version_of_its_own_and_is_no_part_of_the_models_identity(tmp_path):
    def info(**given):
        return identity.profile(spec_of(given), None).applied_to(ServerInfo("m"))

    bare, one = info(), info(a=saved(tmp_path / "a", 8))
    two, moved = info(a=tmp_path / "a", b=saved(tmp_path / "b", 8, "other")), info(a=saved(tmp_path / "copy", 8))
    retrained = info(a=saved(tmp_path / "a", 8, "new"))
    assert len({found.identity for found in (bare, one, two, retrained)}) == 1
    assert one.adapters == two.adapters[:1] == moved.adapters != retrained.adapters
    assert len({found.loaded for found in (bare, one, two, retrained)}) == 4
