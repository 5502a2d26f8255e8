"""What the defaults spare a real engine: answers that loop, and the beginnings that short prompts share."""

from statistics import mean

from benchmarks import banking77, workloads
from benchmarks.harness import RUNS, session, show
from spark_llm import ServerManager
from tests.support import CHAT_MODEL, of, prompts


def loops():
    """It prints the end of each answer that was stopped, for a person to judge."""
    workload = workloads.open_ended(banking77.questions(64)[0])
    with session("local[2]") as spark, ServerManager(spark, CHAT_MODEL) as llm:
        found = of(llm.generate(prompts(spark, workload.prompts), "{prompt}", details=True))
        seconds = llm.last_call.seconds
    failed = [answer for answer in found if answer.error]
    for answer in failed:
        print(answer.completion_tokens, answer.error.message[:40], repr(answer.text[-300:]))
    note = f"{len(failed)} of {len(found)} rows; {seconds:.0f} s"
    show("tokens of an answer that loops", mean(one.completion_tokens for one in failed), at_most=1500, note=note)


def small_blocks():
    """`classify` with ten labels, with the CPU preset's blocks and with vLLM's own."""
    texts, intents = banking77.questions(100 * RUNS + 20, intents=10)
    seconds = {}
    with session("local[2]") as spark:
        for name, engine_args in (("32 tokens", {}), ("vLLM's own", {"block_size": None})):
            with ServerManager(spark, CHAT_MODEL, engine_args=engine_args) as llm:
                llm.classify(prompts(spark, texts[-20:]), "{prompt}", intents)
                calls = []
                for turn in range(RUNS):
                    llm.classify(prompts(spark, texts[100 * turn : 100 * turn + 100]), "{prompt}", intents)
                    calls.append(llm.last_call)
            call = sorted(calls, key=lambda one: one.seconds)[RUNS // 2]
            seconds[name] = call.seconds
            computed = call.prompt_tokens * (1 - call.cache_hit_rate) / call.rows
            show(f"blocks of {name}: tokens computed for a row", computed, note=f"{call.seconds:.1f} s")
    show("speed with the preset / without", seconds["vLLM's own"] / seconds["32 tokens"], at_least=1)
