import pytest

from spark_llm import diagnose
from spark_llm.serving.vllm.known_failures import RULES

# A line for each kind, built around the message's stable core, and what its fix must say.
CASES = {
    "gpu_free_memory": (
        "ValueError: Free memory on cuda:0 (12.0/40.0 GiB) is less than desired GPU memory utilization (0.9).",
        "at most 0.29",
    ),
    "kv_too_small": (
        "ValueError: seq len (8192) is above the tokens that can be stored in KV cache (5120).",
        "max_model_len to at most 5120",
    ),
    "kv_no_blocks": ("ValueError: No available memory for the cache blocks.", "Raise gpu_memory_utilization"),
    "mamba_cache_blocks": ("ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (99).", "at most 99"),
    "oom_sampler_warmup": (
        "torch.OutOfMemoryError: CUDA out of memory.\nRuntimeError: out of memory occurred when warming up",
        "Lower",
    ),
    "oom_graph_capture": (
        '  File "runner.py", line 9, in capture_model\ntorch.OutOfMemoryError: CUDA out of memory.',
        "enforce_eager",
    ),
    "oom_loading": ("torch.OutOfMemoryError: CUDA out of memory. GPU 0 has a total capacity of 22.05 GiB", "22.05 GiB"),
    "memory_profiling_race": ("AssertionError: Error in memory profiling.", "again"),
    "host_memory": ("OSError: [Errno 12] Cannot allocate memory", "memoryOverhead"),
    "gpu_shared_memory": (
        "errors.OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 6.",
        "has 6",
    ),
    "gpu_hardware_fault": ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "Replace the node"),
    "fabric_manager": (
        "RuntimeError: cudaGetDeviceCount() gave Error 802: system not yet initialized",
        "fabricmanager",
    ),
    "cuda_illegal_access": ("torch.AcceleratorError: CUDA error: an illegal memory access was encountered", "eager"),
    "driver_too_old": ("RuntimeError: The NVIDIA driver on your system is too old (found version 12040).", "CUDA 12.4"),
    "driver_library_mismatch": (
        "RuntimeError: Error 803: system has unsupported display driver / cuda driver combination",
        "compat",
    ),
    "cuda_runtime_missing": ("ImportError: libcudart.so.12: cannot open shared object file", "libcudart.so.12"),
    "cublas_mismatch": ("RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling gemm", "LD_LIBRARY_PATH"),
    "abi_mismatch": ("ImportError: /env/flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2", "clean environment"),
    "flashinfer_mismatch": ("RuntimeError: cubin version (0.7) does not match flashinfer version (0.6.2)", "is 0.6.2"),
    "kernel_package_mismatch": ("AttributeError: module 'cutlass.cute' has no attribute 'Tile'", "quack-kernels"),
    "glibc_old": (
        "WARNING Failed to import: version `GLIBC_2.34' not found\nModuleNotFoundError: No module named 'vllm._C'",
        "glibc 2.34",
    ),
    "libstdcxx_old": ("ImportError: libstdc++.so.6: version `GLIBCXX_3.4.29' not found", "LD_LIBRARY_PATH"),
    "no_device": ("RuntimeError: No CUDA GPUs are available", "gpu.amount"),
    "no_kernel_image": ("torch.AcceleratorError: CUDA error: no kernel image is available", "capability"),
    "bf16_unsupported": ("ValueError: Bfloat16 is only supported on newer GPUs. This is a V100.", "float16"),
    "quantization_unsupported": (
        "ValueError: awq is not supported for the current GPU. Minimum capability: 75. Current capability: 70.",
        "7.5, and this GPU has 7.0",
    ),
    "sinks_need_fa3": ("ValueError: backend refused: ['attention sinks not supported']", "TRITON_ATTN"),
    "no_attention_backend": (
        "ValueError: No valid attention backend found for rocm. Reasons: {TRITON_ATTN: [head_size not supported]}",
        "another kind of GPU",
    ),
    "rocm_invalid_function": ("torch.AcceleratorError: HIP error: invalid device function", "float16"),
    "rocm_unsupported_instruction": ("LLVM ERROR: Cannot select: intrinsic %llvm.amdgcn.mfma.f32", "gfx906"),
    "transformers_mismatch": ("AttributeError: LlamaTokenizer has no attribute all_special_tokens_extended", "4.57.6"),
    "triton_kernels_missing": ("ModuleNotFoundError: No module named 'triton_kernels.matmul'", "0.10.1"),
    "vllm_missing": ("ModuleNotFoundError: No module named 'vllm'", "python="),
    "triton_no_compiler": ("RuntimeError: Failed to find C compiler.", "gcc"),
    "triton_python_h": ("stub.c:2:1: fatal error: Python.h: No such file or directory", "python3-dev"),
    "triton_cannot_link_libcuda": (
        "/usr/bin/ld: cannot find -lcuda\nsubprocess.CalledProcessError: gcc",
        "LIBRARY_PATH",
    ),
    "nvcc_missing": ("sh: 1: /opt/cuda/bin/nvcc: not found", "flashinfer-cubin"),
    "ninja_not_on_path": ("FileNotFoundError: No such file or directory: 'ninja'", "PATH"),
    "flashinfer_build_failed": ("RuntimeError: Ninja build failed. Ninja output:", "flashinfer-jit-cache"),
    "compile_cache_race": ("RuntimeError: failed to get the hash of the compiled graph 3", "VLLM_CACHE_ROOT"),
    "hf_gated": ("huggingface_hub.errors.GatedRepoError: 403 for org/model", "HF_TOKEN"),
    "hf_rate_limited": ("HfHubHTTPError: 429 Client Error: Too Many Requests for url", "HF_TOKEN"),
    "hf_offline": ("OSError: We couldn't connect to 'https://huggingface.co' for the files.", "folder"),
    "bad_local_path": (
        "HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/mnt/m'.",
        "/mnt/m is missing",
    ),
    "model_not_found": ("OSError: org/typo is not a valid model identifier", "name"),
    "unsupported_architecture": (
        "ValueError: Model architectures ['NextForCausalLM'] are not supported for now.",
        "Upgrade vLLM",
    ),
    "corrupt_weights": ("SafetensorError: Error while deserializing header: HeaderTooLarge", "download"),
    "weights_mismatch": ("ValueError: There is no module or parameter named 'head' in LlamaForCausalLM", "base model"),
    "lora_rank": ("ValueError: LoRA rank 64 is greater than max_lora_rank 16.", "at least 64"),
    "trust_remote_code": ("ValueError: org/model contains custom code", "trust_remote_code=True"),
    "no_chat_template": ("ValueError: a default chat template is no longer allowed", "chat=False"),
    "harmony_vocab": ("HarmonyError: error downloading or loading vocab file", "TIKTOKEN_ENCODINGS_BASE"),
    "max_len_above_derived": (
        "Value error, 9000 is greater than the derived max_model_len (n_positions=1024.0)",
        "at most 1024",
    ),
    "bad_argument": ("entry.py: error: argument --dtype: invalid choice: 'int3'", "--dtype"),
    "mm_item_above_batch": (
        "ValueError: max_tokens_per_mm_item (9000) is larger than max_num_batched_tokens (8192).",
        "at least 9000",
    ),
    "heads_not_divisible": (
        "ValueError: attention heads (14) must be divisible by tensor parallel size (4).",
        "divides 14",
    ),
    "quantized_shape_not_divisible": (
        "ValueError: The size is not aligned with the quantized weight shape.",
        "tensor_parallel_size",
    ),
    "too_few_gpus": ("ValueError: World size (4) is larger than the number of available GPUs (2)", "at most 2"),
    "nccl_shm": (
        "node:1:1 [0] NCCL WARN Error while creating shared memory segment\nRuntimeError: NCCL error: unhandled",
        "/dev/shm",
    ),
    "nccl_error": ("RuntimeError: NCCL error: internal; try NCCL_DEBUG=INFO", "NCCL_DEBUG"),
    "cuda_fork": ("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "spawn"),
    "gpu_uuid": ("ValueError: invalid literal for int() with base 10: 'GPU-12ab'", "indexes"),
    "vllm_port_is_uri": ("ValueError: invalid literal for int() with base 10: 'tcp://svc:80'", "VLLM_PORT"),
    "internal_port_race": ("DistNetworkError: name: EADDRINUSE, message: address already in use", "out of env="),
    "engine_ready_timeout": (
        "TimeoutError: Timed out waiting for engine core processes to start.",
        "VLLM_ENGINE_READY_TIMEOUT_S",
    ),
    "port_in_use": ("OSError: cannot bind ('127.0.0.1', 8123): Address already in use", "8123"),
    "cpu_binding": ("libnuma: Warning: unparseable cpu description `nobind'\nRuntimeError: failed", "'all'"),
    "fips_abort": ("fips.c:1: FATAL FIPS SELFTEST FAILURE", "OPENSSL_FORCE_FIPS_MODE"),
    "uid_without_name": ("KeyError: 'getpwuid(): uid not found: 185'", "USER"),
    "cache_not_writable": ("OSError: [Errno 30] Read-only file system: '/srv/.triton'", "/srv/.triton"),
    "disk_full": ("OSError: [Errno 28] No space left on device", "HF_HOME"),
    "cpu_seed": ("RuntimeError: CPU Generator does not use offset", "enable_chunked_prefill=False"),
    "engine_hang": ("TimeoutError: RPC call to execute_model timed out.", "restart"),
    "engine_dead": ("vllm.v1.engine.exceptions.EngineDeadError: see above", "memory"),
    "wrapper_only": ("RuntimeError: Engine core initialization failed.", "whole log"),
}
NOISE = "(Worker pid=9) INFO 01-02 03:04:05 [loader.py:7] Loading a shard\n" * 400
WRAPPER = "(APIServer pid=8) RuntimeError: Engine core initialization failed. See root cause above.\n"
STARTED = "(APIServer pid=8) INFO:     Application startup complete.\n"


def dressed(text):
    prefix = "\x1b[1;36m(EngineCore_DP0 pid=9)\x1b[0;0m ERROR 01-02 03:04:05 [core.py:12] "
    return "".join(
        f"{'' if line.startswith(('WARNING', 'libnuma')) else prefix}{line}\r\n" for line in text.splitlines()
    )


def test_every_rule_has_a_case():
    assert [rule.kind for rule in RULES] == list(CASES)


@pytest.mark.parametrize("kind", CASES)
def test_the_cause_is_found_bare_or_far_above_a_wrapper(kind):
    line, advice = CASES[kind]
    for log in (line, NOISE + dressed(line) + NOISE + WRAPPER):
        found = diagnose(log)
        assert found.kind == kind
        assert advice in found.fix
        assert found.evidence in line


def test_a_healthy_log_has_no_diagnosis():
    harmless = [
        "INFO Free memory on device (39/40 GiB) on startup. Desired GPU memory utilization is 0.9.",
        "INFO If you run out of memory while capturing, lower gpu_memory_utilization.",
        "WARNING This card has no bfloat16. Falling back to float16.",
        "WARNING Failed to import an optional kernel: undefined symbol: x",
        "ERROR Error retrieving safetensors: Repo id must be in the form 'repo_name'",
    ]
    assert [diagnose(line) for line in ("", *harmless)] == [None] * 6
    survived = "ConnectionError: HTTPSConnectionPool(host='huggingface.co')\nKeyError: 'tried again'\n"
    assert diagnose("\n".join(harmless) + "\n" + survived + STARTED + NOISE) is None


def test_an_unknown_failure_quotes_its_first_real_exception():
    trace = 'Traceback (most recent call last):\n    raise ValueError("No available memory for the cache blocks")\n'
    found = diagnose(dressed(trace + "ZeroDivisionError: division by zero\nKeyError: 'later'") + WRAPPER)
    assert (found.kind, found.evidence) == ("unknown", "ZeroDivisionError: division by zero")


def test_an_exceptions_name_need_not_end_in_error():
    trace = 'Traceback (most recent call last):\n  File "a.py", line 1\n    run()\nCompilationFailed: no such op'
    assert diagnose(dressed(trace) + WRAPPER).evidence == "CompilationFailed: no such op"
    assert diagnose("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.").kind == "gpu_hardware_fault"


def test_the_evidence_is_the_cause_and_not_the_failed_command_around_it():
    command = "subprocess.CalledProcessError: Command 'cc' returned non-zero exit status 1."
    for cause in ("KeyError: 'inside'", "main.c:1:2: error: no such type"):
        assert diagnose(f"{command}\n{cause}\n").evidence == diagnose(f"{cause}\n{command}\n").evidence == cause
    assert diagnose('ValueError("type fp8e4nv not supported in this architecture.")').kind == "quantization_unsupported"
    assert "Point HOME" in diagnose("PermissionError: [Errno 13] Permission denied: '/.config'").fix


def test_running_out_of_memory_while_serving_is_a_crash_with_that_evidence():
    found = diagnose(STARTED + dressed("torch.OutOfMemoryError: CUDA out of memory.\nEngineDeadError: see above"))
    assert (found.kind, found.evidence) == ("engine_dead", "torch.OutOfMemoryError: CUDA out of memory.")


def test_a_refused_request_is_no_evidence_for_a_later_crash():
    refused = "(APIServer pid=8) ERROR 01-02 03:04:05 [serving_chat.py:251] ValueError: The prompt is too long.\n"
    crash = dressed("EngineCore encountered a fatal error.\nValueError: logits must be of type float32")
    assert diagnose(STARTED + refused) is None
    assert diagnose(STARTED + refused + crash).evidence == "ValueError: logits must be of type float32"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("filler", ["İ\n", "x"], ids=["lines", "one endless line"])
def test_a_file_is_read_in_chunks_without_losing_a_line_between_them(tmp_path, encoding, filler):
    log = tmp_path / "log"
    for size in ((1 << 20) - 20, (1 << 19) - 10):
        log.write_text(filler * (size // len(filler.encode())) + CASES["disk_full"][0], encoding)
        assert diagnose(log).kind == "disk_full"
