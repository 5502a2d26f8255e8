"""Runs jobs on one peer's own in-process vLLM, in the peers' environment: peer_engines.py NAME JOBS.json RESULTS.json

The first job warms the engine up, and its time is the start-up. A result is seconds, prompt tokens and answer tokens.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

RAY_BATCH = 32  # with its 8 batches at once, eight times what the engine runs


def _sampling(job):
    return {"temperature": 0, "max_tokens": job["max_tokens"], "ignore_eos": job["ignore_eos"]}


def _tokens(outputs):
    return sum(len(one.prompt_token_ids) for one in outputs), sum(len(one.outputs[0].token_ids) for one in outputs)


def bare_vllm(model, engine_args, jobs):
    from vllm import LLM, SamplingParams

    llm = LLM(model, **engine_args)
    for job in jobs:
        yield _tokens(llm.generate(job["prompts"], SamplingParams(**_sampling(job)), use_tqdm=False))


def ray_data(model, engine_args, jobs):
    """Ray starts an engine for each execution. So all jobs are one stream, in which each waits for the one before."""
    import pyarrow
    import ray
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=1 << 30)
    ray.data.DataContext.get_current().enable_progress_bars = False
    config = vLLMEngineProcessorConfig(
        model_source=model,
        engine_kwargs=engine_args,
        batch_size=RAY_BATCH,
        placement_group_config={"bundles": [{"CPU": 1}]},
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
        log_engine_metrics=False,
    )
    with tempfile.TemporaryDirectory() as folder:

        def when_its_turn_has_come(batch):
            while not Path(folder, str(batch["job"][0])).exists():
                time.sleep(0.01)
            return batch

        rows = [{"job": number, "text": text} for number, job in enumerate(jobs) for text in job["prompts"]]
        sampling = [_sampling(job) for job in jobs]
        process = build_processor(
            config,
            preprocess=lambda row: {"prompt": row["text"], "sampling_params": sampling[row["job"]]},
            postprocess=lambda row: {"read": row["num_input_tokens"], "written": row["num_generated_tokens"]},
        )
        # No block may hold rows of two jobs, so only the last job may end with a short one.
        blocks = [pyarrow.Table.from_pylist(rows[at : at + RAY_BATCH]) for at in range(0, len(rows), RAY_BATCH)]
        source = ray.data.from_arrow(blocks)
        source = source.map_batches(when_its_turn_has_come, batch_size=None, compute=ray.data.TaskPoolStrategy(1))
        answered = (
            row
            for batch in process(source).iter_batches(batch_size=None, prefetch_batches=0)
            for row in zip(batch["read"], batch["written"], strict=True)
        )
        for number, job in enumerate(jobs):
            Path(folder, str(number)).touch()
            yield [int(sum(counts)) for counts in zip(*(next(answered) for _ in job["prompts"]), strict=True)]
    ray.shutdown()


def daft_prompt(model, engine_args, jobs):
    """Daft starts an engine for each query. Here each is given the first one's, whose tokens are counted."""
    import daft
    from daft.execution import vllm as execution
    from daft.functions import prompt
    from vllm import SamplingParams

    start, executors, outputs = execution.LocalVLLMExecutor, [], []

    def warm_executor(model, engine_args, generate_args, *others):
        if not executors:
            executors.append(start(model, engine_args, dict(generate_args), *others))
            generate = executors[0].llm.generate

            async def counted(*arguments):
                async for output in generate(*arguments):
                    outputs.extend([output] if output.finished else [])
                    yield output

            executors[0].llm.generate = counted
        executors[0].sampling_params, executors[0]._finished_submitting = generate_args["sampling_params"], False
        return executors[0]

    execution.LocalVLLMExecutor = warm_executor
    for job in jobs:
        outputs.clear()
        sampling = SamplingParams(**_sampling(job), output_kind=_final_only())
        options = {"engine_args": engine_args, "generate_args": {"sampling_params": sampling}}
        answer = prompt(daft.col("prompt"), provider="vllm-prefix-caching", model=model, gpus_per_actor=0, **options)
        assert len(daft.from_pydict({"prompt": job["prompts"]}).with_column("answer", answer).collect()) == len(outputs)
        yield _tokens(outputs)
    executors[0].llm.shutdown()


def _final_only():
    from vllm.sampling_params import RequestOutputKind

    return RequestOutputKind.FINAL_ONLY


PEERS = {"LLM.generate": bare_vllm, "Ray Data LLM": ray_data, "Daft": daft_prompt}

if __name__ == "__main__":
    name, jobs, results = sys.argv[1:]
    found, began = [], time.perf_counter()
    for tokens in PEERS[name](**json.loads(Path(jobs).read_text())):
        found.append([time.perf_counter() - began, *tokens])
        Path(results).write_text(json.dumps(found))
        began = time.perf_counter()
