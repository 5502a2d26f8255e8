"""Whether a checkpoint lies where a write with mode("overwrite") would delete it."""

from __future__ import annotations

import re
from contextlib import suppress

from spark_llm.checkpoint.folder import OF_A_COMMAND, Folder
from spark_llm.errors import ConfigError
from spark_llm.spark import file_system
from spark_llm.spark.spark_internals import is_connect

_DATA_FILES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt")
_NAME_OF_AN_OUTPUT = re.compile(r"(out|outputs?|results?)([-_.\d].*)?", re.I)
_SIGNS_OF_A_TABLE = ("_SUCCESS", "_delta_log")
# Spark's readers pass over such names, which is why people give them to a folder inside a table.
_HIDDEN = ("_", ".")


def checked(folder: Folder) -> bool:
    """Refuses a new checkpoint that seems to be an output or to lie in one. Returns whether it may still lie in one.

    That is so while the folder above holds nothing else, since the output may not have been written yet.
    """
    spark, path, is_new = folder.spark, folder.path, not folder.formats
    if path.endswith(OF_A_COMMAND):
        return False
    if is_new and path.lower().endswith(_DATA_FILES):
        raise ConfigError(
            f"checkpoint={path!r} looks like a file for the results, but names a folder for resuming. Choose "
            "another name, and write the DataFrame that the call returns."
        )
    above, _, name = path.rpartition("/")
    is_hidden = name.startswith(_HIDDEN)
    if re.search(r"/_[^/]*$", above):  # as in out/_checkpoints/reviews
        above, _, name = above.rpartition("/")
    if not above.strip("./") or re.fullmatch(r"\w+:(/*|//[^/]*)", above):  # the working folder, a root or a bucket
        return False
    last = above.rpartition("/")[2]
    is_suspect = is_hidden or bool(_NAME_OF_AN_OUTPUT.fullmatch(last)) or last.lower().endswith(_DATA_FILES)
    if names := file_system.names_by_hadoop(spark, above):
        is_table = any(sign in names for sign in _SIGNS_OF_A_TABLE)
    else:
        is_table = any(file_system.exists(spark, f"{above}/{sign}") for sign in _SIGNS_OF_A_TABLE)
        if is_suspect:  # Spark's reader lists all that lies below, so it needs a reason
            with suppress(Exception):  # the rights may end at the checkpoint
                names = file_system.Listing(spark, above).names_in()
    is_alone = names is not None and set(names) <= {name}
    if is_new and (is_table or (is_suspect and is_alone)):
        raise ConfigError(
            f"checkpoint={path} seems to lie inside an output's folder, where a write with mode('overwrite') would "
            f"delete every answer. Put it beside that folder, as in checkpoint='{above}.checkpoint'."
        )
    return (is_table or is_alone) and not is_connect(spark)
