"""What a row costs real vLLM's HTTP front end. The model is nearly free, so the front end is what takes the time."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
from scipy.optimize import nnls

from benchmarks import contenders as run
from benchmarks import workloads
from benchmarks.harness import cpu_seconds, medians, python_workers, session, show
from spark_llm import ServerManager
from tests.support import CHAT_MODEL, NEARLY_FREE

ROWS = 12_000


@contextmanager
def _nearly_free_model():
    # The capacity is a GPU's, and the engine gets a process of its own, so that the front end's CPU can be told apart.
    options = {"engine_args": {**NEARLY_FREE, "max_num_seqs": 256}, "env": {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}}
    with session("local[2]") as spark, ServerManager(spark, CHAT_MODEL, **options) as llm:
        yield spark, llm, llm.servers()[0]


def front_end():
    with _nearly_free_model() as (spark, llm, server):
        front = psutil.Process(server.pid)

        def measure(rows, action, *clients):
            """Rows a second, and milliseconds of CPU for each row: the front end's, and the client processes'."""
            groups = [front], [*python_workers(), *clients]
            before, seconds = [*map(cpu_seconds, groups)], run.timed(action)
            return rows / seconds, *((np.array([*map(cpu_seconds, groups)]) - before) / rows * 1000)

        def report(name, figures):
            show(
                f"{name}: rows a second", figures[0], note="front end {:.2f} ms, client {:.2f} ms".format(*figures[1:])
            )

        short = workloads.short(ROWS)
        df = run.frame(spark, short, 2)
        ours = partial(measure, ROWS, partial(run.our_udf, llm, df, short), front.parent())

        def theirs(size):
            return measure(ROWS, partial(run.blocking_batches, server, df, short, batch_size=size))

        for _ in range(2):
            ours()
        size = max(run.BATCH_SIZES, key=lambda size: theirs(size)[0])
        found = medians(server, {"ours": lambda _: ours(), "NVIDIA's": lambda _: theirs(size)})
        for name, figures in found.items():
            report(f"short, {name}", figures)
        our, their = found.values()
        show("short: rows a second / NVIDIA's", our[0] / their[0], at_least=1.2, note=f"batches of {size}")
        show("short: CPU of front end and client / NVIDIA's", sum(our[1:]) / sum(their[1:]), at_most=0.8)

        plain = measure(3000, partial(run.direct, server, workloads.short(3000)))
        report("short, one chat request a row", plain)
        show("short: our front end's CPU / a chat request's", our[1] / plain[1], at_most=0.3)
        long = workloads.documents(4000, 120, 0)
        plain = measure(4000, partial(run.direct, server, long))
        labels = measure(4000, partial(run.our_udf, llm, run.frame(spark, long, 2), long, choices=["yes", "no"]))
        note = f"{labels[1]:.2f} ms, {plain[1]:.2f} ms"
        show("120 words, two labels: front end's CPU / a chat request's", labels[1] / plain[1], at_most=0.45, note=note)


def short_answers():
    """Whole jobs in which NVIDIA's batches divide each task's rows evenly, which is its best case."""
    with _nearly_free_model() as (spark, llm, server):
        short = workloads.short(12_288)
        df = run.frame(spark, short, 2)
        runs = {"ours": lambda _: run.timed(run.our_udf, llm, df, short)}
        for size in (256, 1024):
            runs[size] = lambda _, size=size: run.timed(run.blocking_batches, server, df, short, batch_size=size)
        for warm_up in runs.values():
            warm_up(0)
        ours, *theirs = medians(server, runs).values()
        note = f"ours {ours:.1f} s; batches of 256 {theirs[0]:.1f} s, of 1,024 {theirs[1]:.1f} s"
        show("12,288 short rows in two tasks: speed / NVIDIA's better", min(theirs) / ours, at_least=1, note=note)


def front_end_costs():
    """The constants of spark_llm/testing/front_end.py, fitted to requests of several shapes on one server."""
    forms = ("ids", "text", "chat")
    names = ["REQUEST", *(f"{name}[{form}]" for name in ("PROMPT", "PROMPT_TOKEN") for form in forms)]
    names += ["OUTPUT_TOKEN", "LOGPROBS"]
    shapes = [(form, 1, words, 1, False) for form in forms for words in (12, 300)]
    shapes += [(form, 64, words, 1, False) for form in forms[:2] for words in (12, 300)]
    shapes += [("ids", 64, 12, 32, False), ("ids", 64, 12, 1, True)]
    with _nearly_free_model() as (_, _, server):
        front = [psutil.Process(server.pid)]

        def seconds_each(path, bodies, in_flight):
            before = cpu_seconds(front)
            run.post_all(server, path, bodies, in_flight)
            return (cpu_seconds(front) - before) / len(bodies)

        def cost(form, prompts, words, tokens, has_logprobs):
            text = workloads.documents(1, words, 0).prompts[0]
            body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 1 if has_logprobs else None}
            if form == "chat":
                body.update(messages=[{"role": "user", "content": text}], logprobs=False)
                return seconds_each("/v1/chat/completions", [body] * 1000, 256)
            body["prompt"] = [text if form == "text" else list(range(1000, 1000 + words))] * prompts
            return seconds_each("/v1/completions", [body] * (1000 if prompts == 1 else 32), max(4, 256 // prompts))

        for shape in shapes[::2]:
            cost(*shape)
        counts = []
        for form, prompts, words, tokens, has_logprobs in shapes:
            of_form = [prompts * (form == one) for one in forms]
            counts.append([1, *of_form, *(words * one for one in of_form), prompts * tokens, prompts * has_logprobs])
        seconds = np.array([cost(*shape) for shape in shapes])
        # Each shape counts by its relative error.
        fitted, _ = nnls(np.array(counts) / seconds[:, None], np.ones(len(shapes)))
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        for name, value in [
            *zip(names, fitted, strict=True),
            ("TOKENIZE", seconds_each("/tokenize", [chat] * 1000, 64)),
        ]:
            show(f"{name}: microseconds", value * 1e6)
