"""`read_documents` on PDFs of 20 pages, beside a bare loop of the same parser."""

import multiprocessing
import random
import tempfile
from pathlib import Path
from statistics import median

import psutil
import pypdfium2

from benchmarks import workloads
from benchmarks.contenders import timed
from benchmarks.harness import RUNS, python_workers, session, show
from spark_llm import read_documents
from tests.documents import pdf

CORES = 2


def _characters(path):
    return sum(len(page.get_textpage().get_text_range()) for page in pypdfium2.PdfDocument(path.read_bytes()))


def _read(spark, folder, files):
    assert read_documents(spark, folder).selectExpr("count_if(length(text) > 9999)").first()[0] == files


def _peak_bytes():
    """Of the largest worker, and of the largest parser's process."""

    def peak(process):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    parsers = [one for one in psutil.Process().children(recursive=True) if "parser_process" in " ".join(one.cmdline())]
    return max(map(peak, python_workers())) + max(map(peak, parsers))


def documents():
    rng = random.Random(0)
    contents = [pdf(["\n".join(workloads.words(rng, 14) for _ in range(50)) for _ in range(20)]) for _ in range(20)]
    with (
        tempfile.TemporaryDirectory() as root,
        multiprocessing.Pool(CORES) as pool,
        session(f"local[{CORES}]") as spark,
    ):
        memory = []
        for files in (200, 2000):
            (folder := Path(root, str(files))).mkdir()
            for number in range(files):
                (folder / f"{number}.pdf").write_bytes(contents[number % len(contents)])
            _read(spark, folder, files)
            memory.append(_peak_bytes())
        runs = [
            (timed(_read, spark, folder, files), timed(pool.map, _characters, list(folder.iterdir())))
            for _ in range(RUNS)
        ]
    ours, bare = map(median, zip(*runs, strict=True))
    show("time of read_documents / a bare loop", ours / bare, at_most=1.3, note=f"{ours:.1f} s, {bare:.1f} s")
    note = f"{memory[0] >> 20} MiB, {memory[1] >> 20} MiB"
    show("a worker's memory for 2,000 files / for 200", memory[1] / memory[0], at_most=1.1, note=note)
