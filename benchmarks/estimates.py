"""`estimate` on 200 rows, against the job that it prices."""

import random
from dataclasses import replace

from benchmarks import banking77, workloads
from benchmarks import contenders as run
from benchmarks.harness import reset, session, show, simulated_gpu
from spark_llm import ServerManager
from tests.support import CHAT_MODEL, prompts

SAMPLE = 200


def _compare(spark, llm, workload, tolerance, empty_the_cache):
    rows, call = len(workload.prompts), {"max_tokens": workload.max_tokens, "cache": False}
    sample = replace(workload, prompts=random.Random(0).sample(workload.prompts, SAMPLE))
    found = llm.estimate(run.frame(spark, sample, 1), "{prompt}", rows=rows, **call)
    trial = f"{found.trial_requests:,} requests in {llm.last_call.seconds:.0f} s"
    empty_the_cache()
    llm.generate(run.frame(spark, workload, 2), "{prompt}", **call)
    note = f"{found.seconds:.0f} s for {llm.last_call.seconds:.0f} s; the trial took {trial}"
    ratio = found.seconds / llm.last_call.seconds
    show(f"{workload.name}: estimate / run", ratio, at_least=1 - tolerance, at_most=1 + tolerance, note=note)


def estimates():
    with simulated_gpu() as (spark, llm):
        llm.generate(run.frame(spark, workloads.short(2000, 1), 2), "{prompt}", max_tokens=1)
        for workload in (workloads.short(60_000), workloads.ragged(3000), workloads.documents(1500, 1000, 0)):
            reset(llm)
            _compare(spark, llm, workload, 0.2, lambda: reset(llm))


def real_estimates():
    """The time of a job, and then a rubric after a message against the order that `cheaper` offers."""
    with session("local[2]") as spark, ServerManager(spark, CHAT_MODEL) as llm:
        texts, intents = banking77.questions(SAMPLE, intents=16)
        df, template = prompts(spark, texts), f"Message: {{prompt}}\n\n{workloads.rubric(intents)}"
        cheaper = llm.estimate(df, template, choices=intents).cheaper
        seconds, answers, computed = [], [], []
        for one in (template, cheaper.template):
            # Another system prompt, so that the prefix cache holds nothing of the estimate's requests.
            answers.append(
                sorted(llm.generate(df, one, choices=intents, system="Be exact.").select("id", "answer").collect())
            )
            seconds.append(llm.last_call.seconds)
            computed.append(llm.last_call.prompt_tokens * (1 - llm.last_call.cache_hit_rate))
        show("cheaper: tokens spared, as offered", cheaper.saving, note=str(cheaper)[:80])
        show("cheaper: tokens spared, by the server's count", 1 - computed[1] / computed[0])
        show("cheaper: times as fast", seconds[0] / seconds[1], note="{:.0f} s, {:.0f} s".format(*seconds))
        show("cheaper: agreement of the two runs", sum(a == b for a, b in zip(*answers, strict=True)) / SAMPLE)
        _compare(spark, llm, workloads.uneven(900, 1), 0.3, lambda: None)
