"""Answers that outlast a job. docs/checkpoints.md has the behaviour, and this is the stored format.

Format 3
--------
    PATH/spark-llm-format-3/TASK/TIME-SUFFIX-commit-ROWS/part-*.parquet
    PATH/spark-llm-format-3/TASK/TIME-SUFFIX-merged-ROWS/part-*.parquet
    PATH/spark-llm-format-3/TASK/TIME-SUFFIX-of-TASK-use-VARIANT-SOURCE/part-*.parquet
    PATH/spark-llm-format-3/TASK/TIME-SUFFIX-open-CALL/part-*.parquet

TASK is the start of the hash of everything but the row, and TIME is in UTC. The server's adapters are not in it, since
a record has its own adapter among its `conditions`. Release 0.1.0 hashed them in, and such a task is carried on.

A `use` folder has the description that `tasks()` shows, and in `older_tasks` the tasks of older formats that `forget`
deletes with it. Its name has hashes of what else is known of the weights, and of an Endpoint's URLs. After `-of-`,
which older names lack, stands the task under which it is listed: itself, or the one that it is a stage of.

An `open` folder says that no call has returned the answers of the call CALL yet.

Sixteen or more small commits that have been copied equally often are copied into one `merged` folder. Its file
`_replaces` lists them, and the first call a week later deletes them.

The columns of a commit:
    key string                  SHA-256 of the task's hash and the row's values as JSON
    draw bigint                 0, or the number of a sampled duplicate
    max_tokens bigint           the request's limit, or 0 for the default
    value string                the answer; under a schema, the JSON {"v": ...}
    vector array<float>         the answer of `embed`
    extras string               JSON of what only some verbs have: `probabilities`, `group_sizes`, `samples`, `logprobs`
    text, reasoning, finish_reason string; prompt_tokens, completion_tokens int; truncated boolean      as in `details`
    error_kind, error_message string        null for a success
    is_passing boolean          whether the error is one to try again
    context_limit int           the model's context, where a longer one could have changed the answer
    conditions array<string>    hashes of what else the answer rests on, such as `null_as`
    is_cached boolean           whether an executor's cache gave it; older records lack it
    call string                 the call that got it; older records lack it
    commit string               the commit that first held it

`extract` stores what the model said, unchecked; see operators/extract/readings.py. A whole document's `extras` are
ReadingsOfAWhole, and a chunk's `value` is a list of Readings. Release 0.1.0 had `evidence` in those `extras`, an object
of `value` and `traces` for a chunk, and a further task for the merged values.

A note is a record with only a `key` and `extras` of the form {"note": number}. It holds the `max_error_rate` under
which a failure was accepted, the Unix time at which `deduplicate` first saw a text, or the number of the label that a
classifier gave; -1 leaves the row to the model.

Formats 1 and 2
---------------
    PATH/spark-llm-format-2/TASK/CALL/COMMIT
    PATH/spark-llm-format-1/TASK/COMMIT

Format 2 has `probabilities` as JSON, and lacks `extras`, `conditions`, `is_cached`, `call` and `commit`. Format 1 also
lacks `max_tokens`, `truncated` and `is_passing`. It has `max_tokens` in its keys, so a changed limit pays for every
row. Its keys lack `dtype`, `load_format` and some other engine options, and a warning says so when it is used. An
answer that today's rules would not accept is asked for again.

tests/fixtures has a store of each format, and one of every verb, which every release must open.
"""
