"""Finds the root cause in a vLLM log. It can lie hundreds of lines above the last error."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from spark_llm.serving.vllm.known_failures import RULES, Rank, Rule

_CHUNK = 1 << 20
_CONTEXT = 8000
_LONGEST_LINE = 1200
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    r"\s*(?:[\w.-]+ +\| |\d{4}-\d\d-\d\d[T ][\d:.,]+Z? |\([^()]*pid=\d+[^()]*\) |\[rank\d+\]: |\[spark_llm\] "
    r"|(?:INFO|WARNING|ERROR|DEBUG|CRITICAL) \d\d-\d\d [\d:.]+ (?:\[[^\]]*\]|\S+\]) ?)*"
)
# The first of these on a line is its level. Later ones are advice, as in NCCL_DEBUG=INFO.
_LEVEL = re.compile(r"(?P<mild>(?<![\w=])(?:INFO|DEBUG|WARNING)\b|Warning: )|ERROR|NCCL WARN|Error: |error: ")
# What these modules log went back to one request, such as a prompt that is too long. The server lived on.
_REQUEST_HANDLER = re.compile(r"[\[ ]serving\w*\.py:\d+\]")
_SOURCE_CODE = re.compile(r"""raise \w|assert |r?f?["']|logger\.""")
_EXCEPTION = re.compile(
    r"(?:[\w.]*(?:Error|Exception)(?:: .+|$)|Segmentation fault|Fatal Python error|Aborted|\S+ (?:fatal )?error: )"
    r"|(?:[a-z_]\w*\.)+[A-Z][a-z]\w*: \S"  # a class in a module, whatever its name
)
_EXCEPTION_MARKS = ("error", "exception", "segmentation fault", "aborted")
# The line after a traceback's last frame, which names the exception whatever that is called.
_TRACEBACK = "traceback (most recent call last)"
_ANY_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z][a-z]\w*(?:: \S|$)")
_LONGEST_TRACEBACK = 30_000
_NOT_A_CAUSE = re.compile(
    r"Engine core init|KeyboardInterrupt|SystemExit|EngineDeadError|CancelledError|see stack trace|See root cause", re.I
)
_STARTED = "application startup complete"


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    evidence: str
    cause: str
    fix: str

    @property
    def is_specific(self) -> bool:
        return self.kind not in ("wrapper_only", "unknown", "engine_dead")

    def __str__(self) -> str:
        return f"Cause ({self.kind}): {self.cause}\nFix: {self.fix}\nEvidence: {self.evidence}"


@dataclass(frozen=True)
class _Match:
    position: int
    diagnosis: Diagnosis
    rank: Rank
    is_mild: bool = False


def diagnose(log: str | bytes | os.PathLike[str]) -> Diagnosis | None:
    """Returns why a vLLM server failed, from its log (the text, or a Path). None for a healthy log."""
    scan = _Scan()
    for chunk in _chunks(log):
        scan.feed(chunk)
    scan.feed("\n")
    return scan.verdict()


def explain(log: str, symptom: str, fix: str | None = None) -> str:
    """Returns the body of a server's error. Where no rule knows the cause, the end of the log stands before the fix."""
    found = diagnose(log)
    if found and found.is_specific:
        return str(found)
    if found and found.kind != "wrapper_only":
        verdict = str(found)
    elif "SIGKILL" in symptom:
        verdict = (
            "Cause: something killed it, most often the kernel or the cluster manager for memory.\n"
            "Fix: raise spark.executor.memoryOverhead, or use a host with more memory."
        )
    elif "hung" in symptom:
        verdict = "Fix: if one step can really take that long, raise stall_timeout."
    else:
        verdict = str(found) if found else f"Fix: {fix or 'Run the command by hand there; its log names no cause.'}"
    tail = [line[:300] for line in _COLOUR.sub("", log[-20_000:]).splitlines() if line.strip()][-15:]
    return "\n".join(["The end of its log:", *(f"  {line}" for line in tail or ["(empty)"]), verdict])


class _Scan:
    """Each rule is looked for by a plain phrase first, which is what makes a huge log quick."""

    def __init__(self) -> None:
        self._before = ""
        self._rest = ""
        self._offset = 0
        self._started_at = -1
        self._found: dict[int, _Match] = {}
        self._exception: _Match | None = None

    def feed(self, chunk: str) -> None:
        text = self._rest + chunk
        cut = max(text.rfind("\n") + 1, len(text) - _LONGEST_LINE)
        text, self._rest = _COLOUR.sub("", text[:cut]), text[cut:]
        start, text = len(self._before), self._before + text
        # Some letters change their length when lowered, and positions must agree.
        lowered = text.encode("ascii", "replace").lower().decode()
        started = lowered.rfind(_STARTED, start)
        if started >= 0:
            # The server came up, so whatever it could have shrugged off before, it did.
            self._started_at, self._exception = self._offset + started, None
            self._found = {
                index: finding
                for index, finding in self._found.items()
                if not finding.is_mild and not RULES[index].survivable
            }
        for index, rule in enumerate(RULES):
            known = self._found.get(index)
            if known is None or known.is_mild:
                self._look_for(index, rule, text, lowered, start, started)
        if self._exception is None or self._exception.rank > Rank.UNKNOWN:
            self._look_for_exception(text, lowered, max(start, started))
        self._before = text[-_CONTEXT:]
        self._offset += len(text) - len(self._before)

    def verdict(self) -> Diagnosis | None:
        findings = [*self._found.values(), *filter(None, [self._exception])]
        if all(finding.is_mild for finding in findings):
            return None
        best = min(findings, key=lambda finding: (max(finding.rank, finding.is_mild * Rank.BROAD), finding.position))
        crash = next((found.diagnosis for found in findings if found.diagnosis.kind == "engine_dead"), None)
        if crash and best.diagnosis.kind == "unknown":
            return Diagnosis(crash.kind, best.diagnosis.evidence, crash.cause, crash.fix)
        return best.diagnosis

    def _look_for(self, index: int, rule: Rule, text: str, lowered: str, start: int, started: int) -> None:
        for begin, end in _lines_with(rule.phrases, lowered, max(start, started) if rule.survivable else start):
            line = text[begin:end]
            if rule.pattern and not re.search(rule.pattern, line, re.I):
                continue
            is_mild, message = _is_mild(line), _message(line)
            if _SOURCE_CODE.match(message) or (is_mild and (not rule.in_warnings or begin < started)):
                continue
            if rule.after and not re.search(rule.after, text[max(0, begin - _CONTEXT) : end]):
                continue
            if rule.while_starting and 0 <= self._started_at < self._offset + begin:
                continue
            diagnosis = Diagnosis(rule.kind, message, rule.cause, rule.fix_for(text[begin : end + 600]))
            if not (is_mild and index in self._found):
                self._found[index] = _Match(self._offset + begin, diagnosis, rule.rank, is_mild)
            if not is_mild:
                return

    def _look_for_exception(self, text: str, lowered: str, start: int) -> None:
        for begin, end in _lines_with((*_EXCEPTION_MARKS, _TRACEBACK), lowered, start):
            pattern = _EXCEPTION
            if _TRACEBACK in lowered[begin:end]:
                pattern, (begin, end) = _ANY_EXCEPTION, _end_of_traceback(text, begin, end)
            line = text[begin:end]
            message = _message(line)
            if pattern.match(message) and not _is_mild(line) and not _NOT_A_CAUSE.search(message):
                if "validation error" in message:  # pydantic's reason is on the lines below
                    message = " ".join([message, *map(_message, text[end : end + 600].splitlines()[1:3])])
                unknown = Diagnosis(
                    "unknown",
                    message[:_LONGEST_LINE],
                    "No rule knows this failure. The evidence is the first real exception in the log.",
                    "Read the evidence, and search vLLM's issues for it.",
                )
                # A child's failure is reported first, and its cause after or above that.
                rank = Rank.CRASH if "CalledProcessError" in message else Rank.UNKNOWN
                if self._exception is None or rank < self._exception.rank:
                    self._exception = _Match(self._offset + begin, unknown, rank)
                if rank == Rank.UNKNOWN:
                    return


def _end_of_traceback(text: str, begin: int, end: int) -> tuple[int, int]:
    """Returns the first line after this one that is not indented beyond it."""
    margin = text[begin:end].lower().find(_TRACEBACK)
    at = end + 1
    for line in text[at : at + _LONGEST_TRACEBACK].split("\n"):
        if line[margin : margin + 1].strip():
            return at, at + min(len(line), _LONGEST_LINE)
        at += len(line) + 1
    return begin, end


def _is_mild(line: str) -> bool:
    level = _LEVEL.search(line, 0, 160)
    return bool((level and level["mild"]) or _REQUEST_HANDLER.search(line, 0, 160))


def _message(line: str) -> str:
    prefix = _PREFIX.match(line)
    return line[prefix.end() if prefix else 0 :].strip()


def _lines_with(phrases: tuple[str, ...], lowered: str, start: int) -> Iterator[tuple[int, int]]:
    upcoming = {phrase: at for phrase in phrases if (at := lowered.find(phrase, start)) >= 0}
    while upcoming:
        at = min(upcoming.values())
        floor = max(0, at - _LONGEST_LINE // 2)
        begin = max(lowered.rfind("\n", floor, at) + 1, floor)
        end = lowered.find("\n", at, begin + _LONGEST_LINE)
        end = min(len(lowered), begin + _LONGEST_LINE) if end < 0 else end
        yield begin, end
        upcoming = {
            phrase: following
            for phrase, position in upcoming.items()
            if (following := position if position >= end else lowered.find(phrase, end)) >= 0
        }


def _chunks(log: str | bytes | os.PathLike[str]) -> Iterator[str]:
    if isinstance(log, str | bytes):
        for start in range(0, len(log), _CHUNK):
            part = log[start : start + _CHUNK]
            yield (part if isinstance(part, str) else part.decode(errors="replace")).replace("\r", "\n")
        return
    with open(log, "rb") as file:
        head = file.read(_CHUNK)
        decoder = codecs.getincrementaldecoder(json.detect_encoding(head))(errors="replace")
        while head:
            yield decoder.decode(head).replace("\r", "\n")
            head = file.read(_CHUNK)
