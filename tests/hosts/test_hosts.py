"""A standalone cluster of five hosts on one machine. Each has its own network namespace, hostname and disk.

The namespaces are joined to each other and to nothing else. Making them needs root.
"""

import os
import secrets
import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import ROOT, program, running, wait_until

HOSTS = {"master": "10.77.0.1", **{f"worker-{number}": f"10.77.0.{number + 1}" for number in range(1, 5)}}
SPARK_CLASS = Path(os.environ["SPARK_HOME"]) / "bin/spark-class"
DISK = "/mnt"


class Cluster:
    def __init__(self, folder):
        self.folder, tag = folder, secrets.token_hex(3)
        self.namespaces = {host: f"llm-{tag}-{host}" for host in HOSTS}
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in HOSTS.items()))

    def ip(self, host, words):
        subprocess.run(["ip", "-n", self.namespaces[host], *words.split()], check=True)

    @contextmanager
    def network(self):
        with ExitStack() as stack:
            for host, namespace in self.namespaces.items():
                subprocess.run(["ip", "netns", "add", namespace], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", namespace])
                stack.callback(self.power_off, host)
                self.ip(host, "link set lo up")
                if host == "master":
                    self.ip(host, "link add eth0 type bridge")
                else:
                    self.ip("master", f"link add {host} type veth peer name eth0 netns {namespace}")
                    self.ip("master", f"link set {host} master eth0 up")
                self.ip(host, f"address add {HOSTS[host]}/24 dev eth0")
                self.ip(host, "link set eth0 up")
            yield

    def on(self, host, command):
        boot = f"hostname {host}; mount --bind {self.folder}/hosts /etc/hosts; mount -t tmpfs disk {DISK}"
        variables = f"SPARK_LOCAL_IP={HOSTS[host]} SPARK_LOCAL_DIRS={DISK}/spark SPARK_LLM_RUN_DIR={DISK} HOME={DISK}"
        script = f"set -e; {boot}; exec env {variables} {shlex.join(map(str, command))}"
        return ["ip", "netns", "exec", self.namespaces[host], "unshare", "-m", "-u", "sh", "-c", script]

    def pids(self, host):
        return subprocess.check_output(["ip", "netns", "pids", self.namespaces[host]], text=True).split()

    def power_off(self, host):
        if pids := self.pids(host):
            subprocess.run(["kill", "-9", *pids], stderr=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("hosts")
    assert os.geteuid() == 0, "Network namespaces need root."
    made = Cluster(tmp_path)
    with made.network(), ExitStack() as stack:
        for host in HOSTS:
            role = (
                ["master.Master"]
                if host == "master"
                else ["worker.Worker", "-c", 2, "-m", "1g", "-d", DISK, "master:7077"]
            )
            command = [SPARK_CLASS, f"org.apache.spark.deploy.{role[0]}", "--host", host, *role[1:]]
            stack.enter_context(running(made.on(host, command), log := tmp_path / f"{host}.log"))
            wait_until(
                lambda log=log: any(sign in log.read_text() for sign in ("ALIVE", "Successfully registered")), 90
            )
        yield made


GROUPS = """
def is_executor(process, server):
    with suppress(psutil.Error):
        is_ours = process.environ().get("SPARK_LLM_TEST_RUN") == RUN
        return is_ours and f"--executor-id {server.executor} " in " ".join(process.cmdline())

os.environ["SPARK_LOCAL_IP"] = "10.77.0.1"
conf = {"spark.driver.host": "master", "spark.cores.max": "8", "spark.executor.cores": "2"}
with spark_session("spark://master:7077", conf) as spark:
    with simulated(spark, "in-groups", executors_per_server=2, engine_args={"max_num_seqs": 16}) as llm:
        places = {(one.group, one.rank): one for one in llm.servers()}
        pairs = {(places[group, 0].host, places[group, 1].host) for group in (0, 1)}
        assert pairs == {("worker-1", "worker-2"), ("worker-3", "worker-4")}
        job = in_background(lambda: answers(numbered(spark, 1200, 16, "[sim:delay=0.5] "), llm.udf()("prompt")))
        wait_until(lambda: llm.stats().rows > 100, 120)
        for key in ((0, 0), (1, 1)):
            next(one for one in psutil.process_iter() if is_executor(one, places[key])).kill()
        assert job.result() == [f"[sim:delay=0.5] {n}" for n in range(1200)]
        wait_until(lambda: {(one.group, one.rank) for one in llm.servers()} == set(places), 90)
    assert not with_word("in-groups")
"""


def test_two_groups_of_two_lose_a_head_and_a_follower_and_no_row(cluster):
    with running(cluster.on("master", program(GROUPS)), log := cluster.folder / "groups.log", cwd=ROOT) as driver:
        assert driver.wait(400) == 0, log.read_text()[-4000:]
    for host in HOSTS:
        wait_until(lambda host=host: len(cluster.pids(host)) == 1)  # Spark's own daemon


DRIVER = """
import pytest
from spark_llm import ConfigError
from spark_llm.cli.files import output_checks
from spark_llm.cli.files.places import Place

os.environ["SPARK_LOCAL_IP"] = "10.77.0.1"
conf = {{"spark.driver.host": "master", "spark.cores.max": "8", "spark.executor.cores": "2"}}
with spark_session("spark://master:7077", conf) as spark:
    df, rows = numbered(spark, 200, 4), [f"row {{n}}" for n in range(200)]
    with simulated(spark, "on-hosts") as llm:
        assert sorted(server.host for server in llm.servers()) == [f"worker-{{number}}" for number in (1, 2, 3, 4)]
        assert answers(df, llm.udf()("prompt")) == of(llm.generate(df, "{{prompt}}")) == rows

        before = llm.stats().prompt_tokens
        with pytest.raises(ConfigError, match="not one folder for the whole cluster"):
            llm.generate(df, "new {{prompt}}", checkpoint="{disk}/own")
        with pytest.raises(ConfigError, match="not one folder for the whole cluster"):
            output_checks.check_with_spark(spark, Place.of("{disk}/out.parquet/"), Place.of("in.csv"), False)
        assert llm.stats().prompt_tokens == before

        seen, slow = llm.stats().rows, numbered(spark, 3000, 4, "[sim:delay=2] ")
        job = in_background(lambda: of(llm.generate(slow, "{{prompt}}", checkpoint="{folder}/shared")))
        wait_until(lambda: llm.stats().rows > seen, 120)
        Path("{folder}/under way").touch()
        assert job.result() == [f"[sim:delay=2] {{n}}" for n in range(3000)]
        assert sorted(server.host for server in llm.servers()) == ["worker-1", "worker-3", "worker-4"]
    assert not with_word("on-hosts")
"""


def test_a_job_across_hosts_outlives_the_loss_of_one_and_leaves_nothing(cluster):
    folder = cluster.folder
    command = cluster.on("master", program(DRIVER.format(folder=folder, disk=DISK)))
    with running(command, folder / "driver.log", cwd=ROOT) as driver:
        wait_until(lambda: (folder / "under way").exists() or driver.poll() is not None, 300)
        cluster.power_off("worker-2")
        assert driver.wait(240) == 0, (folder / "driver.log").read_text()[-4000:]
    wait_until(lambda: len(cluster.pids("worker-1")) == 1)  # Spark's worker alone
