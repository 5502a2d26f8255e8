"""Facts as executors would report them. They are written from published figures, not recorded on a GPU."""

from dataclasses import replace

from spark_llm.serving.executor.host.facts import EngineFacts, HostFacts, ModelFacts
from spark_llm.serving.executor.host.gpus import Gpu

GIB = 1 << 30
A100 = Gpu("0", "GPU-aaaa", "NVIDIA A100-SXM4-80GB", int(79.25 * GIB), int(78.8 * GIB), 8.0)
T4 = Gpu("0", "GPU-tttt", "Tesla T4", 15 * GIB, 15 * GIB, 7.5)
QWEN_14B = ModelFacts(
    config={
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "hidden_size": 5120,
        "max_position_embeddings": 32768,
        "torch_dtype": "bfloat16",
        "sliding_window": 131072,
        "use_sliding_window": False,
    },
    weight_bytes=int(27.57 * GIB),
    cache_folder="/cache",
)
ENGINE = EngineFacts(
    "/env/bin/python",
    version="0.35.0",
    modules=["entrypoints.cli.main", "entrypoints.openai.api_server"],
    options=["max_model_len", "gpu_memory_utilization", "tensor_parallel_size", "dtype", "quantization"],
    architectures=["Qwen2ForCausalLM"],
    model_types=["qwen2", "llama"],
    torch="2.13.0+cu130",
    torch_cuda="13.0",
)


def host(*, engine=None, model=None, config=None, **changes):
    described = replace(QWEN_14B, config={**QWEN_14B.config, **(config or {})}, **(model or {}))
    facts = HostFacts(
        "1", "node", (A100,), None, "nvidia", "580.65", "13.0", replace(ENGINE, **(engine or {})), described
    )
    return replace(facts, **{"memory_bytes": 200 * GIB, "shm_bytes": 16 * GIB, "disk_bytes": 500 * GIB, **changes})


def gpus(count):
    return tuple(replace(A100, device=str(index), uuid=f"GPU-{index}") for index in range(count))
