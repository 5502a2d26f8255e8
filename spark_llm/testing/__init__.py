"""A simulated engine, for testing pipelines without a GPU. docs/testing.md describes it.

with ServerManager(spark, "any-name", command=spark_llm.testing.command()) as llm: ...
"""

from __future__ import annotations

import sys

__all__ = ["command"]


def command(**settings: object) -> list[str]:
    """Returns what to pass as `command=`. Each setting becomes a `--sim-` flag, as in `command(speed=4)`."""
    flags = [f"--sim-{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "spark_llm.testing", *flags]
