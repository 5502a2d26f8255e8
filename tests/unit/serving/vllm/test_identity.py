"""What counts as the same model, and which models think."""

import json
import struct

import pytest

from spark_llm.serving.executor.host import model_files
from spark_llm.serving.executor.host.facts import ModelFacts
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm import identity
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.transport.messages import ServerInfo


def identity_of(model="m", **engine_args):
    return identity.profile(ServerSpec(str(model), engine_args), None).applied_to(ServerInfo("m")).loaded


def test_every_option_counts_but_those_about_speed_and_serving():
    shaping = {
        "dtype": "float16",
        "load_format": "dummy",
        "logits_processors": ["mine:Processor"],
        "config": "serve.yaml",
        "hf_overrides.rope_theta": 5,
        "skip_tokenizer_init": False,
        "an_option_of_next_year": 1,
    }
    assert len({identity_of(), *(identity_of(**{name: value}) for name, value in shaping.items())}) == len(shaping) + 1
    speed = {"max_num_seqs": 8, "max_model_len": 99, "tensor_parallel_size": 2, "port": 1, "compilation_config.mode": 0}
    assert identity_of(**speed, revision=None) == identity_of()


@pytest.mark.parametrize(
    "form",
    [
        lambda path: {"lora_modules": [f"tuned={path}"]},
        lambda path: {"lora_modules": [json.dumps({"name": "tuned", "path": str(path)})]},
        lambda path: {"lora_modules": [{"name": "tuned", "path": path}]},
        lambda path: {"config": path / "weights"},
        lambda path: {"model": path},
    ],
)
def test_a_path_counts_by_what_it_holds(tmp_path, form):
    for name, weights in (("a", "old"), ("copy", "old"), ("b", "new")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_text(weights)
        (tmp_path / name / "train.log").write_text(name)
    first, copy, other = (identity_of(**form(tmp_path / name)) for name in ("a", "copy", "b"))
    assert first == copy != other


def test_a_change_to_one_small_tensor_of_a_large_file_is_seen(tmp_path):
    size, path = 300 << 20, tmp_path / "model.safetensors"
    spans = {"a": [0, 99_999_000], "head": [99_999_000, 99_999_100], "b": [99_999_100, size]}
    header = json.dumps({"__metadata__": {}, **{name: {"data_offsets": span} for name, span in spans.items()}}).encode()
    hashes = set()
    for value in b"01":
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            file.truncate(8 + len(header) + size)
            file.seek(spans["head"][0], 1)
            file.write(bytes([value]) * 100)
        hashes.add(model_files.content_hash(tmp_path))
    assert len(hashes) == 2


@pytest.mark.parametrize(
    ("folder", "model_type", "template", "expected"),
    [
        ("critical_thinking/Llama-3-8B-thinking", "llama", "{% if add_generation_prompt %}assistant", "never"),
        ("oss-20b", "gpt_oss", "", "harmony"),
        ("mine", "qwen3", "{% if add_generation_prompt %}{% if enable_thinking is false %}<think></think>", "optional"),
        ("mine", "qwen3", "{{ text.split('</think>')[-1] }}{% if add_generation_prompt %}assistant", "never"),
        ("mine", "qwen2", "{% if add_generation_prompt %}assistant\n<think>\n", "always"),
        ("mine", "mistral", "Think in [THINK] and [/THINK].{{ messages }}", "always"),
    ],
)
def test_thinking_is_read_from_the_config_and_the_chat_template(tmp_path, folder, model_type, template, expected):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    assert identity.profile(ServerSpec(str(tmp_path / folder)), None).thinking.value == expected


def test_without_the_files_a_rendered_prompt_or_the_last_part_of_the_name_decides():
    assert Thinking.from_name("/data/critical_thinking/Llama-3-8B") is Thinking.UNKNOWN
    assert Thinking.from_prompt("<|start|>user<|message|>Hi<|end|><|start|>assistant") is Thinking.HARMONY
    assert Thinking.from_prompt("Hi assistant<think>") is Thinking.ALWAYS
    assert Thinking.from_prompt("Hi assistant<think></think>") is Thinking.UNKNOWN


def test_a_changed_pooling_module_is_another_model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    (tmp_path / "1_Pooling").mkdir()
    profiles = []
    for mode in ("mean", "cls"):
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}_tokens": True}))
        profiles.append(identity.profile(ServerSpec(str(tmp_path)), None))
    assert profiles[0].variant != profiles[1].variant
    assert profiles[0].identity == profiles[1].identity, "the keys of older checkpoints must stay"


def test_the_hash_of_a_large_file_is_the_one_in_stored_keys(tmp_path):
    spans = {f"t{n}": {"data_offsets": [n << 20, (n + 1) << 20]} for n in range(200)}
    header = json.dumps(spans).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for n in range(200):
            file.seek(8 + len(header) + (n << 20) + (1 << 19))
            file.write(str(n).encode())
    assert model_files.content_hash(tmp_path) == "9e3dbbefc2546b13751942d52a4a8c61a13a2e2bfd4b55816b460a9761cc2cac"


@pytest.mark.parametrize(
    ("facts", "problem"),
    [
        (ModelFacts("unreadable", "no answer in 120 s"), "no answer in 120 s"),
        (ModelFacts("unreadable", "no answer in 120 s", identity="m@abc"), ""),
        (ModelFacts("unreadable", model_files.OF_ANOTHER_KIND), ""),
    ],
)
def test_weights_that_could_not_be_read_have_no_identity(facts, problem):
    assert identity.profile(ServerSpec("m"), facts).applied_to(ServerInfo("m")).identity_problem == problem
