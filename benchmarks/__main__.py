"""python -m benchmarks [--banking77=FOLDER] [--matching=FOLDER] [--snips=FOLDER] [NAME ...]

It runs all, or those named, and exits with 1 at a miss.
"""

import os
import subprocess
import sys

from benchmarks import (
    banking77,
    calls,
    cascades,
    chaos,
    documents,
    estimates,
    extraction,
    front_end,
    generate,
    harness,
    less_work,
    limits,
    matching,
    nearest,
    peers,
    quality,
    servers,
    snips,
    start_up,
    tasks,
    udf,
)

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(udf.speed, udf.quick_look, udf.memory, udf.real_speed, banking77.many_labels),
        *(front_end.front_end, front_end.short_answers, front_end.front_end_costs, peers.peers),
        *(peers.peers_at_defaults, less_work.loops, less_work.small_blocks, start_up.start_up),
        *(estimates.estimates, estimates.real_estimates, documents.documents),
        *(
            generate.savings,
            generate.nothing_to_save,
            generate.columns,
            generate.overhead,
            generate.scaling,
            generate.size,
        ),
        *(tasks.labels, tasks.embeddings, tasks.diagnosis, chaos.chaos, chaos.chaos_generate),
        *(chaos.chaos_verbs, calls.spark_jobs, calls.slow_answers, calls.many_calls),
        *(
            quality.quality,
            snips.snips,
            snips.snips_small,
            extraction.samples,
            extraction.extraction_speed,
            extraction.evaluation,
        ),
        *(servers.groups, servers.sharing, servers.bad_card),
        *(cascades.calls_avoided, cascades.million_rows, cascades.long_texts),
        *(matching.join, matching.deduplicate, matching.real_join, nearest.nearest_texts, nearest.nearest_vectors),
        *(limits.large_rows, limits.large_file, limits.history, limits.supervisor_memory, limits.refused_rows),
    )
}

names = [word for word in sys.argv[1:] if not word.startswith(("--banking77=", "--matching=", "--snips="))] or list(
    BENCHMARKS
)
for word in set(sys.argv[1:]) - set(names):
    flag, _, folder = word.partition("=")
    os.environ[flag[2:].upper()] = folder
if set(names) - set(BENCHMARKS):
    sys.exit(f"Choose from: {' '.join(BENCHMARKS)}")
if len(names) == 1:
    BENCHMARKS[names[0]]()
    sys.exit(bool(harness.missed))
# A process for each, so that none inherits another's JVM or peak of memory.
sys.exit(max([subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode for name in names]))
