"""Known ways for vLLM to fail. docs/troubleshooting.md is generated from this file."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from enum import IntEnum


class Rank(IntEnum):
    """The lowest rank wins, then the earliest line."""

    SPECIFIC = 0
    BROAD = 1
    UNKNOWN = 2
    CRASH = 3
    WRAPPER = 4


@dataclass(frozen=True)
class Rule:
    kind: str
    phrases: tuple[str, ...]
    """The stable core of the message, in lower case. Any one of them marks the line."""
    cause: str
    fix: str
    pattern: str | None = None
    """What the line must match as well."""
    figures: tuple[str, str] | None = None
    """A pattern with groups, and the sentence that puts them into the fix. `{share}` is first over second."""
    after: str | None = None
    """What must stand in the lines above."""
    rank: Rank = Rank.SPECIFIC
    in_warnings: bool = False
    """vLLM logs this cause as a warning, and fails later for its want."""
    survivable: bool = False
    """It means nothing if the server goes on to start."""
    while_starting: bool = False

    def fix_for(self, text: str) -> str:
        found = self.figures and re.search(self.figures[0], text, re.I | re.S)
        if not found or not self.figures:
            return self.fix
        values = [value for value in found.groups() if value is not None]
        share = math.floor(float(values[0]) / float(values[1]) * 100 - 1) / 100 if "{share" in self.figures[1] else 0
        return f"{self.figures[1].format(*values, share=max(share, 0.01))} {self.fix}"


_NUMBER = r"(\d+(?:\.\d+)?)"
_SHM = "Enlarge /dev/shm (Kubernetes: an emptyDir with medium Memory; Docker: --shm-size)."

# fmt: off
RULES = (
    # GPU memory
    Rule("gpu_free_memory", ("is less than desired gpu memory", "is less than requested gpu memory"),
         "Another process, often the RAPIDS pool or an earlier server, holds part of the GPU.",
         "Free the GPU, lower gpu_memory_utilization, or lower spark.rapids.memory.gpu.allocFraction.",
         figures=(rf"\({_NUMBER} ?/ ?([1-9][\d.]*) GiB\)",
                  "Only {0} of {1} GiB is free: set gpu_memory_utilization to at most {share}.")),
    Rule("kv_too_small", ("that can be stored in kv cache", "larger than the available kv cache"),
         "The KV cache cannot hold one request of the full context length.",
         "A shorter max_model_len, a higher gpu_memory_utilization or more GPUs an executor makes room.",
         figures=(r"stored in KV cache \((\d+)\)|maximum model length is (\d+)",
                  "Set max_model_len to at most {0}.")),
    Rule("kv_no_blocks", ("no available memory for the cache blocks",),
         "The weights leave no memory for the KV cache.",
         "Raise gpu_memory_utilization. If it is high already, use more GPUs or a quantized checkpoint."),
    Rule("mamba_cache_blocks", ("mamba cache blocks",),
         "A hybrid model needs one cache block for each running sequence, and has too few.",
         "A lower max_num_seqs or a higher gpu_memory_utilization makes it fit.", pattern="exceed",
         figures=(r"cache blocks \((\d+)\)", "Set max_num_seqs to at most {0}.")),
    Rule("oom_sampler_warmup", ("out of memory occurred when warming up",),
         "The cache took the memory that the sampler needs for a full batch.",
         "Lower gpu_memory_utilization or max_num_seqs.",
         figures=(r"with (\d+) dummy", "It failed with max_num_seqs at {0}.")),
    Rule("oom_graph_capture", ("out of memory",),
         "The cache took the memory that CUDA graphs need.",
         "Lower gpu_memory_utilization or max_num_seqs, or set enforce_eager=True.",
         after=r"capture_end|capture_model|capture_cudagraphs|Capturing CUDA graph", while_starting=True),
    Rule("oom_loading", ("failed to load model - not enough", "cuda out of memory", "hip out of memory",
                         "cuda error: out of memory"),
         "The weights do not fit in the GPU's free memory.",
         "Use a quantized or smaller checkpoint, or more GPUs an executor, and free the GPU of other work.",
         figures=(rf"total capacity of {_NUMBER} GiB", "The GPU has {0} GiB."),
         rank=Rank.BROAD, while_starting=True),
    Rule("memory_profiling_race", ("error in memory profiling",),
         "Another process freed GPU memory while vLLM was measuring it.",
         "Start again once the earlier server has gone."),
    Rule("host_memory", ("is less than desired cpu memory", "cannot allocate memory", "can't allocate memory",
                         "decrease --kv-cache-memory-bytes"),
         "The host, or the process's address-space limit, has too little memory.",
         "Unset spark.executor.pyspark.memory, raise spark.executor.memoryOverhead, and on a CPU lower "
         "VLLM_CPU_KVCACHE_SPACE."),
    Rule("gpu_shared_memory", ("out of resource: shared memory",),
         "A kernel of this model needs more on-chip memory than the GPU has. It is not about /dev/shm.",
         "Use a newer GPU, or another attention backend.",
         figures=(r"Required: (\d+), Hardware limit: (\d+)", "It needs {0} bytes, and the GPU has {1}.")),
    # The card
    Rule("gpu_hardware_fault", ("ecc error", "uncorrectable", "xid ", "fallen off the bus", "gpu is lost",
                                "gpu requires reset"),
         "The GPU itself has failed.", "Replace the node. `dmesg | grep Xid` and `nvidia-smi -q` there show the fault.",
         pattern=r"ecc error|uncorrectable (ecc|nvlink|error)|\bxid \(?(pci|\d)|off the bus|is lost|requires reset",
         in_warnings=True),
    Rule("fabric_manager", ("system not yet initialized",),
         "The GPUs are joined by NVSwitch, and its fabric manager is not running.",
         "Start nvidia-fabricmanager on that host, in the driver's own version.", in_warnings=True),
    Rule("cuda_illegal_access", ("illegal memory access",), "A GPU kernel read or wrote outside its memory.",
         "Set enforce_eager=True, or try another attention backend or vLLM version. If only one host has it, suspect "
         "its card.", rank=Rank.BROAD),
    # Drivers and builds
    Rule("driver_too_old", ("driver on your system is too old", "compiled with an unsupported toolchain",
                            "driver version is insufficient"),
         "The NVIDIA driver is older than the CUDA that torch and vLLM were built for.",
         "Upgrade the driver (580 or later for CUDA 13), install a CUDA 12 build of vLLM, or install "
         "cuda-compat and set VLLM_ENABLE_CUDA_COMPATIBILITY=1. On Kubernetes the container toolkit must "
         "match too; the GPU Operator manages both.",
         figures=(r"found version (\d\d)0?(\d+)0\b", "The driver reaches CUDA {0}.{1}."), in_warnings=True),
    Rule("driver_library_mismatch", ("unsupported display driver / cuda driver", "driver/library version mismatch"),
         "The libcuda that was loaded is not the running driver's.",
         "Take any CUDA compat folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d. After a driver's upgrade, "
         "restart the host.", in_warnings=True),
    Rule("cuda_runtime_missing", ("cannot open shared object file",),
         "vLLM was built for another major version of CUDA than the one installed.",
         "Install the vLLM wheel for this host's CUDA version; changing torch alone is not enough.",
         pattern=r"libcu(dart|blas|dnn)|libnvrtc", figures=(r"(lib\w+\.so[.\d]*\d)", "It needs {0}."),
         in_warnings=True),
    Rule("cublas_mismatch", ("cublas_status_invalid_value",),
         "cuBLAS refused a call, most often because its libraries were loaded from two CUDA installations.",
         "Take other CUDA toolkits off LD_LIBRARY_PATH in env=, and out of /etc/ld.so.conf.d.",
         rank=Rank.BROAD, while_starting=True),
    Rule("abi_mismatch", ("undefined symbol", "no such operator", "'_opnamespace'", "is missing value for argument"),
         "vLLM's compiled kernels do not match the installed torch, or its own Python code.",
         "Install vLLM into a clean environment and let it choose torch. On a vendor's image, restore its "
         "own vLLM and torch.", in_warnings=True, rank=Rank.BROAD),
    Rule("flashinfer_mismatch", ("does not match flashinfer version",), "FlashInfer's packages differ in version.",
         "Install flashinfer-cubin and flashinfer-jit-cache in the version of flashinfer-python.",
         figures=(r"match flashinfer version \(([\w.+]+)\)", "That version is {0}.")),
    Rule("kernel_package_mismatch", ("module 'cutlass", "from 'cutlass"),
         "nvidia-cutlass-dsl does not suit the kernels that use it.",
         "Upgrade quack-kernels, or install vLLM into a clean environment.", pattern="has no attribute|cannot import"),
    Rule("glibc_old", ("glibc_2",), "The operating system's C library is older than the wheel needs.",
         "Use a newer image, or build vLLM from source.", pattern="not found",
         figures=(r"GLIBC_([\d.]+)", "It needs glibc {0}."), in_warnings=True),
    Rule("libstdcxx_old", ("glibcxx_", "cxxabi_"), "The system's old libstdc++ was loaded.",
         "Put the environment's lib folder first in LD_LIBRARY_PATH, through env=.", pattern="not found",
         in_warnings=True),
    Rule("no_device", ("failed to infer device type", "no hip gpus are available", "no cuda gpus are available",
                       "found no nvidia driver"),
         "vLLM sees no GPU that this build can use.",
         "Give the executor a GPU (spark.executor.resource.gpu.amount) and put the driver's libraries on "
         "LD_LIBRARY_PATH. On ROCm or DCU restore the vendor's torch and check /dev/kfd. Without a GPU, "
         "install vLLM's CPU build."),
    Rule("no_kernel_image", ("no kernel image is available",), "This build has no kernels for this GPU.",
         "Use a build of vLLM for the GPU's compute capability, or another GPU."),
    Rule("bf16_unsupported", ("bfloat16 is only supported on",), "The GPU has no bfloat16.",
         "Set dtype to 'float16'."),
    Rule("quantization_unsupported", ("is not supported for the current gpu", "not supported in this architecture"),
         "The checkpoint's quantization needs a newer GPU.", "Use another checkpoint, GPU or vLLM version.",
         figures=(r"Min\w* capability: (\d+)(\d)\W+Current capability: (\d+)(\d)",
                  "It needs compute capability {0}.{1}, and this GPU has {2}.{3}.")),
    Rule("sinks_need_fa3", ("sinks are only supported in", "sink setting not supported", "sinks not supported"),
         "gpt-oss needs attention sinks, which the chosen backend lacks on this GPU.",
         "Upgrade vLLM and leave the backend to it, or choose TRITON_ATTN (TRITON_ATTN_VLLM_V1 on 0.10.1)."),
    Rule("no_attention_backend", ("no valid attention backend", "is not valid for this configuration"),
         "No attention kernel in this build suits this model's attention, these options and this GPU.",
         "The evidence gives each backend's reason. Leave out attention_backend, kv_cache_dtype and block_size if you "
         "set them. Otherwise use a newer vLLM, another kind of GPU, or another model.",
         pattern="backend", rank=Rank.BROAD),
    Rule("rocm_invalid_function", ("hip error: invalid device function",),
         "vLLM or flash-attn was built for another AMD or Hygon card.",
         "Use the vendor's image for this card, with dtype 'float16' and VLLM_USE_TRITON_FLASH_ATTN=1."),
    Rule("rocm_unsupported_instruction", ("llvm.amdgcn", "linearlayoutconversions.cpp"),
         "Triton emitted matrix instructions that this card lacks.",
         "Make Triton target gfx906, or run a dense model in float16 on a later vendor image.",
         pattern="cannot select|assertion"),
    Rule("transformers_mismatch", ("all_special_tokens_extended", "from 'transformers",
                                   "is already used by a transformers config"),
         "The installed transformers does not suit this vLLM.",
         "Install the version that vLLM asks for (4.57.6 for vLLM 0.11), or upgrade vLLM.", pattern="error"),
    Rule("triton_kernels_missing", ("no module named 'triton_kernels",),
         "MXFP4 weights, as in gpt-oss, need triton_kernels, which this build lacks.",
         "Use vLLM 0.10.1 or later with Triton 3.4. On a vendor's image get a newer image; keep its torch.",
         survivable=True),
    Rule("vllm_missing", ("no module named 'vllm'", "no module named vllm"), "That interpreter has no vLLM.",
         "Install it there, or name another with python= or SPARK_LLM_VLLM_PYTHON."),
    # Compiling at start-up
    Rule("triton_no_compiler", ("failed to find c compiler",), "Triton needs a C compiler.",
         "Install gcc on the executors, or set CC."),
    Rule("triton_python_h", ("python.h: no such file",), "Triton needs Python's headers.",
         "Install python3-dev on the executors."),
    Rule("triton_cannot_link_libcuda", ("cannot find -lcuda", "libcuda.so cannot found"),
         "Triton builds a helper, and the linker finds no libcuda.so.",
         "Put the folder of the driver's libcuda.so, or the toolkit's lib64/stubs, on LIBRARY_PATH, through env=."),
    Rule("nvcc_missing", ("nvcc",), "FlashInfer compiles kernels, and there is no nvcc.",
         "Install the matching flashinfer-cubin and flashinfer-jit-cache, or set VLLM_USE_FLASHINFER_SAMPLER=0.",
         pattern=r"could not find nvcc|nvcc: (command )?not found|no such file or directory: '\S*nvcc"),
    Rule("ninja_not_on_path", ("directory: 'ninja'", "ninja: not found", "ninja is required"),
         "FlashInfer runs ninja, which is not on PATH.",
         "Install ninja in the engine's environment, and put that environment's bin on PATH."),
    Rule("flashinfer_build_failed", ("ninja build failed", "toolkit headers are incompatible"),
         "FlashInfer compiles kernels at start-up, and the CUDA toolkit there could not build them.",
         "Install flashinfer-jit-cache, which has them compiled, or an nvcc of the same CUDA version as torch's. If "
         "only the sampler needs them, pass env={'VLLM_USE_FLASHINFER_SAMPLER': '0'}.", rank=Rank.BROAD),
    Rule("compile_cache_race", ("failed to get the hash of the compiled graph",),
         "Several servers wrote to one compile cache.",
         "Give each its own VLLM_CACHE_ROOT and TORCHINDUCTOR_CACHE_DIR; spark_llm does unless env= sets them."),
    # The model
    Rule("hf_gated", ("gated repo", "gatedrepoerror"), "The model is gated, and there is no token with access.",
         "Accept its terms on Hugging Face, and pass env={'HF_TOKEN': ...}."),
    Rule("hf_rate_limited", ("too many requests",),
         "Hugging Face limits the rate of requests, as when many servers start.",
         "Pass env={'HF_TOKEN': ...}, or download the model beforehand and pass its folder. spark_llm waits and tries "
         "again for startup_timeout.", pattern="429", survivable=True),
    Rule("hf_offline", ("offline mode is enabled", "offlinemodeisenabled", "host='huggingface.co",
                        "host=\\'huggingface.co", "couldn't connect to 'https://huggingface.co",
                        "outgoing traffic has been disabled"),
         "Hugging Face cannot be reached, and the model is not in the cache.",
         "Download the model beforehand and pass its folder, or unset HF_HUB_OFFLINE and open the network.",
         rank=Rank.BROAD, survivable=True),
    Rule("bad_local_path", ("repo id must be in the form", "repo id must use alphanumeric"),
         "The model's path does not exist on that executor, so it was taken for a repository.",
         "Put the folder on every executor, or on a shared mount.", pattern="^(?!.*retrieving safetensors)",
         figures=(r"repo_name': '([^']+)'", "{0} is missing."), survivable=True),
    Rule("model_not_found", ("invalid repository id or local directory", "repositorynotfounderror",
                             "is not a valid model identifier"),
         "No such repository, or a folder without config.json.",
         "Correct the model's name. A private repository needs HF_TOKEN.", rank=Rank.BROAD),
    Rule("unsupported_architecture", ("does not recognize this architecture", "are not supported for now"),
         "The model is newer than the installed vLLM, or of a kind that it does not run.",
         "Upgrade vLLM as a whole; upgrading only transformers breaks it.", rank=Rank.BROAD),
    Rule("corrupt_weights", ("error while deserializing header", "failed finding central directory"),
         "A file of weights is cut short, or is only a Git LFS pointer.",
         "Delete the model's files and download them again. In a git clone, run git lfs pull."),
    Rule("weights_mismatch", ("there is no module or parameter named", "weights were not initialized from checkpoint"),
         "The checkpoint's tensors do not fit the class that vLLM chose for it.",
         "Upgrade vLLM, or save a merged fine-tune with its base model's config and tensor names."),
    Rule("lora_rank", ("is greater than max_lora_rank",), "An adapter's rank is above the server's limit.",
         "Raise max_lora_rank. vLLM takes 8, 16, 32, 64 and some larger ranks.",
         figures=(r"rank (\d+) is greater", "Set max_lora_rank to at least {0} in engine_args.")),
    Rule("trust_remote_code", ("contains custom code", "requires you to execute the"),
         "The model brings code of its own.",
         "Read that code. If you trust it, set trust_remote_code=True in engine_args and pin its revision."),
    Rule("no_chat_template", ("default chat template is no longer",), "The model has no chat template.",
         "Use an instruct model, pass chat=False, or set chat_template in engine_args."),
    Rule("harmony_vocab", ("error downloading or loading vocab",),
         "gpt-oss downloads its vocabulary at each start, even with local weights.",
         "Put o200k_base.tiktoken in the model's folder, or in one that TIKTOKEN_ENCODINGS_BASE names."),
    Rule("max_len_above_derived", ("is greater than the derived max_model_len",),
         "max_model_len is more than the model was built for.",
         "Lower it. Overriding the model's limit crashes on long prompts.",
         figures=(r"derived max_model_len \(\w+=(\d+)", "Set max_model_len to at most {0}.")),
    # Options and parallelism
    Rule("bad_argument", ("error: unrecognized arguments", "error: argument ", "error: ambiguous option"),
         "This vLLM does not take one of the options, or its value.", "Correct or remove it in engine_args.",
         figures=(r"(?:arguments?|option):? (--?[\w-]+)", "It refused {0}.")),
    Rule("mm_item_above_batch", ("max_tokens_per_mm_item",),
         "One image, video or sound of this model takes more tokens than a step holds, and cannot be split.",
         "Raise max_num_batched_tokens, or set language_model_only=True if the rows are only text.",
         pattern="max_num_batched_tokens",
         figures=(r"max_tokens_per_mm_item \((\d+)\)", "Set max_num_batched_tokens to at least {0}.")),
    Rule("heads_not_divisible", ("must be divisible by tensor parallel", "total_num_kv_heads % tp_size"),
         "The attention heads cannot be split evenly over the GPUs.",
         "Change tensor_parallel_size, or run more executors with fewer GPUs each.",
         figures=(r"heads \((\d+)\)", "Use a number of GPUs that divides {0}.")),
    Rule("quantized_shape_not_divisible", ("not aligned with the quantized weight shape",
                                           "is not divisible by weight quantization", "divisible by min_thread"),
         "The groups of the quantized weights cannot be split over this many GPUs.",
         "Lower tensor_parallel_size, and use pipeline_parallel_size for the other GPUs."),
    Rule("too_few_gpus", ("larger than the number of available gpus", "required gpus exceeds the total"),
         "The parallelism asks for more GPUs than the server sees.",
         "Lower tensor_parallel_size, or raise spark.executor.resource.gpu.amount.",
         figures=(r"available GPUs \((\d+)\)", "Set tensor_parallel_size to at most {0}.")),
    Rule("nccl_shm", ("while creating shared memory segment", "failed to extend /dev/shm"),
         "/dev/shm is too small for the GPUs to talk through.", _SHM, in_warnings=True),
    Rule("nccl_error", ("nccl error", "ncclsystemerror", "ncclinternalerror", "ncclunhandledcudaerror"),
         "The GPUs could not set up communication.",
         f"{_SHM} Add the IPC_LOCK capability. NCCL_DEBUG=INFO in env= shows more.", rank=Rank.BROAD),
    Rule("cuda_fork", ("re-initialize cuda in forked subprocess",), "CUDA was in use before the workers forked.",
         "Pass env={'VLLM_WORKER_MULTIPROC_METHOD': 'spawn'}."),
    # The environment
    Rule("gpu_uuid", ("invalid literal for int()",), "This vLLM cannot read UUIDs in CUDA_VISIBLE_DEVICES.",
         "Use indexes there, or upgrade vLLM.", pattern=r"'(GPU|MIG)-"),
    Rule("vllm_port_is_uri", ("appears to be a uri", "base 10: 'tcp://"),
         "Kubernetes set VLLM_PORT to the address of a service named vllm.",
         "Unset VLLM_PORT, or set enableServiceLinks: false."),
    Rule("internal_port_race", ("server socket has failed to listen", "eaddrinuse", "zmqerror: address already"),
         "Two of the engines' processes picked the same internal port.",
         "Start again. Take VLLM_PORT out of env= if it is there: spark_llm chooses it where that helps."),
    Rule("engine_ready_timeout", ("timed out waiting for engine",),
         "One of vLLM's processes gave up waiting for another, which was still starting.",
         "Take VLLM_ENGINE_READY_TIMEOUT_S out of env=, or raise it: spark_llm sets it to a week. If the download "
         "is what is slow, download the model beforehand.", rank=Rank.BROAD),
    Rule("port_in_use", ("address already in use",), "Another process listens on the server's port.",
         "Choose another port in engine_args, or leave it out.", rank=Rank.BROAD,
         figures=(r"', (\d+)\)", "Port {0} is taken.")),
    Rule("cpu_binding", ("unparseable cpu description",), "This vLLM cannot read VLLM_CPU_OMP_THREADS_BIND.",
         "Set it to 'all', or to a range of cores such as 0-7. Older versions do not know 'nobind'.", in_warnings=True),
    Rule("fips_abort", ("fips selftest failure",), "OpenCV's own OpenSSL aborts in FIPS mode.",
         "Remove OPENSSL_FORCE_FIPS_MODE from the server's environment, or use an older OpenCV."),
    Rule("uid_without_name", ("uid not found", "no username set in the environment"),
         "The process's user id has no name, and torch asks for one.",
         "Set USER to any name; spark_llm does so for the servers that it starts."),
    Rule("cache_not_writable", ("permission denied", "read-only file system"), "A cache folder cannot be written.",
         "Point HOME at a writable folder, through env=, and HF_HOME too if it is set.",
         pattern=r"cache|\.triton|\.config|huggingface|flashinfer|'/(home|nonexistent)",
         figures=(r": '([^']+)'", "It tried {0}."), survivable=True),
    Rule("disk_full", ("no space left on device", "disk quota exceeded"), "The disk is full.",
         "Point HF_HOME at a larger disk, through env=."),
    # While serving
    Rule("cpu_seed", ("generator does not use offset",),
         "vLLM's CPU build crashes when it reads the prompt of a request with a seed in parts.",
         "Set enable_chunked_prefill=False in engine_args, or leave out seed."),
    Rule("engine_hang", ("rpc call to", "engine iteration timed out"), "A worker stopped answering.",
         "A restart usually helps. If it returns, lower max_num_seqs or upgrade vLLM.", pattern="timed out",
         rank=Rank.BROAD),
    Rule("engine_dead", ("enginedeaderror", "enginecore encountered a", "died unexpectedly"),
         "The engine crashed while it was serving.",
         "If the evidence is about memory, lower gpu_memory_utilization or max_num_seqs.", rank=Rank.CRASH),
    Rule("wrapper_only", ("engine core initialization failed", "engine process failed to start"),
         "The engine's process failed, and this log does not say why.",
         "Get the whole log: the cause is above this line. If nothing is, the process crashed or was killed, and "
         "dmesg on that host shows which.", rank=Rank.WRAPPER),
)
# fmt: on
