"""Prints docs/troubleshooting.md, from the rules of the diagnosis. A test checks that the page is current."""

from spark_llm.serving.vllm.known_failures import RULES

COMMON = """
    gpu_free_memory kv_too_small oom_loading host_memory driver_too_old no_device bf16_unsupported triton_no_compiler
    hf_gated unsupported_architecture trust_remote_code no_chat_template max_len_above_derived nccl_shm disk_full
""".split()  # noqa: SIM905

print(f"""\
# Troubleshooting

<!-- Generated: python scripts/troubleshooting.py > docs/troubleshooting.md -->

```sh
spark-llm doctor Qwen/Qwen3-8B    # before a start: checks the cluster and the model
spark-llm diagnose server.log     # after one: says why a vLLM server failed, and what to change
```

`ServerStartError` and `ServerLostError` carry that diagnosis, with the log's own figures.
It knows {len(RULES)} kinds of failure, which are all in `spark_llm/serving/vllm/known_failures.py`. Any other has the
kind `unknown`, and its first real exception as the evidence.

For a row that failed, see [`details`](api.md#details).

These are the common kinds.

| Kind | The log says | Cause | Fix |
|---|---|---|---|""")
by_kind = {rule.kind: rule for rule in RULES}
for rule in (by_kind[kind] for kind in COMMON):
    cells = f"`{rule.kind}`", f"`{rule.phrases[0].strip()}`", rule.cause, rule.fix
    print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|")
print("\nThe tests provoke six kinds on real vLLM. The others follow vLLM's source and its users' reports.")
