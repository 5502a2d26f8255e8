"""A checkpoint on a store whose credentials only Spark's reader and writer get, as under Unity Catalog."""

import pytest
from py4j.protocol import Py4JJavaError

from spark_llm import Checkpoint, ConfigError
from spark_llm.spark import spark_internals
from tests.support import numbered, of, sent

SOURCE = """
import java.io.*;
import org.apache.hadoop.fs.*;

public class Guarded extends RawLocalFileSystem {
    public java.net.URI getUri() { return java.net.URI.create("SCHEME:///"); }
    public String getScheme() { return "SCHEME"; }

    private static boolean isCalledByPython() {
        boolean found = false;
        for (StackTraceElement frame : Thread.currentThread().getStackTrace()) {
            if (frame.getClassName().startsWith("org.apache.spark.")) return false;
            found |= frame.getClassName().startsWith("py4j.");
        }
        return found;
    }

    private static void guard() throws IOException { if (isCalledByPython()) throw new REFUSAL("No credentials"); }

    public boolean exists(Path path) throws IOException {
        try { return getFileStatus(path) != null; } catch (FileNotFoundException missing) { return false; }
    }
    public FileStatus getFileStatus(Path path) throws IOException { guard(); return super.getFileStatus(path); }
    public FileStatus[] listStatus(Path path) throws IOException { guard(); return super.listStatus(path); }
    public boolean mkdirs(Path path) throws IOException { guard(); return super.mkdirs(path); }
    public boolean delete(Path path, boolean all) throws IOException { return exists(path) && super.delete(path, all); }
    public FSDataInputStream open(Path path, int size) throws IOException { guard(); return super.open(path, size); }
}
"""


def guarded(spark, scheme, refusal):
    """Compiles the file system with the compiler that Spark ships. Local tasks find it in Hadoop's cache."""
    compiler, hadoop = spark._jvm.org.codehaus.janino.SimpleCompiler(), spark._jvm.org.apache.hadoop
    compiler.cook(SOURCE.replace("SCHEME", scheme).replace("REFUSAL", refusal))
    conf = hadoop.conf.Configuration()
    conf.setClassLoader(compiler.getClassLoader())
    conf.set(f"fs.{scheme}.impl", "Guarded")
    hadoop.fs.Path(f"{scheme}:///").getFileSystem(conf)


@pytest.mark.parametrize(("scheme", "refusal"), [("denies", "IOException"), ("hides", "FileNotFoundException")])
def test_a_checkpoint_needs_only_sparks_reader_and_writer(spark, llm, server, tmp_path, scheme, refusal):
    guarded(spark, scheme, refusal)
    path = f"{scheme}://{tmp_path}/3"  # the name of the format's own folder ends in this too
    sent(server)
    for rows, new in ((20, 20), (30, 10)):
        done = llm.generate(numbered(spark, rows, 2), "{prompt}", checkpoint=path, cache=False)
        assert (of(done), sent(server)) == ([f"row {n}" for n in range(rows)], new)
    with pytest.raises(Py4JJavaError, match="No credentials"):
        spark_internals.read_small_file(spark, path)
    assert not list(tmp_path.glob("3/*/*/*-open-*/*.parquet"))

    saved = Checkpoint(spark, path)
    (task,) = saved.tasks().collect()
    assert task.answers == 30
    saved.forget(task)
    assert saved.tasks().count() == 0
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="holds something else"):
        llm.generate(numbered(spark, 2, 1), "{prompt}", checkpoint=f"{scheme}://{tmp_path}/other")
    (tmp_path / "other" / "_delta_log").mkdir()
    with pytest.raises(ConfigError, match="inside an output's folder"):
        llm.generate(numbered(spark, 2, 1), "{prompt}", checkpoint=f"{scheme}://{tmp_path}/other/saved")
