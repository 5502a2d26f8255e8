"""The result of `check()`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from spark_llm.display import counted, html_table
from spark_llm.errors import ConfigError

Level = Literal["error", "warning", "skipped", "preset"]
_ORDER = ("error", "warning", "skipped", "preset")


@dataclass(frozen=True)
class Finding:
    level: Level
    message: str
    check: str = ""
    """The name that `skip_checks` takes."""
    executors: tuple[str, ...] = ()

    @property
    def where(self) -> str:
        more = f" and {len(self.executors) - 4} more" if len(self.executors) > 4 else ""
        return f"executor{'s' * (len(self.executors) > 1)} {', '.join(self.executors[:4])}{more}"

    def __str__(self) -> str:
        return f"[{self.check}] {self.message}" + (f" ({self.where})" if self.executors else "")


def error(message: str) -> Finding:
    return Finding("error", message)


def warning(message: str) -> Finding:
    return Finding("warning", message)


def skipped(message: str) -> Finding:
    return Finding("skipped", message)


@dataclass(frozen=True, repr=False)
class CheckReport:
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, findings: Iterable[Finding], waived: Collection[str] = ()) -> CheckReport:
        """Makes a report. A finding that holds on many executors is listed once."""
        merged: dict[Finding, tuple[str, ...]] = {}
        for finding in findings:
            if finding.check in waived:
                finding = Finding("skipped", "Waived by skip_checks.", finding.check)
            same = replace(finding, executors=())
            merged[same] = tuple(dict.fromkeys((*merged.get(same, ()), *finding.executors)))
        listed = [replace(finding, executors=executors) for finding, executors in merged.items()]
        return cls(tuple(sorted(listed, key=lambda finding: _ORDER.index(finding.level))))

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "warning"]

    @property
    def ok(self) -> bool:
        return not self.errors

    def raise_for_errors(self) -> None:
        if self.errors:
            lines = [f"- {finding}" for finding in self.errors] + [f"- warning: {found}" for found in self.warnings]
            waiver = f"If a check is wrong, skip_checks=[{self.errors[0].check!r}] overrules it."
            raise ConfigError("\n".join([f"The servers were not started: {self._count}. {waiver}", *lines]))

    @property
    def _count(self) -> str:
        return f"{counted(len(self.errors), 'error')}, {counted(len(self.warnings), 'warning')}"

    def __repr__(self) -> str:
        return "\n".join([f"Checks: {self._count}.", *(f"{found.level}: {found}" for found in self.findings)])

    def _repr_html_(self) -> str:
        rows = [(f.level, f.check, f.message, f.where if f.executors else "") for f in self.findings]
        return html_table(f"Checks: {self._count}", ("level", "check", "finding", "where"), rows)
