"""Prints docs/troubleshooting.md, from the rules of the diagnosis. A test checks that the page is current."""

from spark_llm.serving.vllm.known_failures import RULES

print("""\
# Troubleshooting

<!-- Generated: python scripts/troubleshooting.py > docs/troubleshooting.md -->

`ServerStartError` and `ServerLostError` carry the diagnosis of the server's log. For a log from elsewhere, run
`spark-llm diagnose FILE`, or call `spark_llm.diagnose(text)`. Where the log has the figures, the fix quotes them.
A failure that no rule knows has the kind `unknown`, and its first real exception as the evidence.

Six kinds are provoked on real vLLM by the tests: `bad_argument`, `bad_local_path`, `kv_too_small`,
`max_len_above_derived`, `trust_remote_code` and `unsupported_architecture`. The others follow vLLM's source and
its users' reports.

| Kind | The log says | Cause | Fix |
|---|---|---|---|""")
for rule in RULES:
    cells = f"`{rule.kind}`", f"`{rule.phrases[0].strip()}`", rule.cause, rule.fix
    print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|")
