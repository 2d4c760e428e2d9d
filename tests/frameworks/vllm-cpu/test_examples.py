"""The programs and command lines of the JobSet and LeaderWorkerSet examples, as processes on the CPU.

One replica runs, with a tiny model and one rank in each of its pods. Each pod has an agent of its own.
"""

import contextlib
import importlib.metadata
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

import weightsync
from rigs import build, distance, free_port, save, save_tokenizer, server
from vllm_servers import OPTIONS, is_paused, logprobs, stamp

EXAMPLES = Path(__file__).parents[3] / "examples"
ON_THE_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
# On the CPU a later pipeline stage gets its buffers from the warm-up, which --enforce-eager would skip.
ENGINE_OPTIONS = OPTIONS.replace(
    "--enforce-eager", '--compilation-config={"mode":1,"backend":"eager"}'
).split()


def jobset_pods(objects):
    """The engine's pods and the trainer's, each with the variables that its controller would add."""
    trainer, engine = (job["template"]["spec"] for job in objects["JobSet"]["spec"]["replicatedJobs"])
    indices = range(trainer["completions"])
    return [(engine["template"], {})], [(trainer["template"], {"JOB_COMPLETION_INDEX": i}) for i in indices]


def leaderworkerset_pods(objects):
    group = objects["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    templates = [group["leaderTemplate"]] + [group["workerTemplate"]] * (group["size"] - 1)
    shared = {"LWS_GROUP_SIZE": group["size"], "LWS_LEADER_ADDRESS": "127.0.0.1"}
    engine = [(template, shared | {"LWS_WORKER_INDEX": i}) for i, template in enumerate(templates)]
    return engine, [(objects["Job"]["spec"]["template"], {})]


def process_of(template, variables, agent, replacements):
    """The command and environment of the pod's container. `replacements` maps patterns to whole arguments."""
    (container,) = template["spec"]["containers"]
    command = []
    for argument in container["command"] + container.get("args", []):
        argument = re.sub(r"\$\((\w+)\)", lambda match: str(variables[match[1]]), argument)
        command += next((new for old, new in replacements.items() if re.fullmatch(old, argument)), [argument])
    environment = {each["name"]: each["value"] for each in container.get("env", [])}
    return command, environment | ON_THE_CPU | {"WEIGHTSYNC_SOCKET": agent.socket}


@contextlib.contextmanager
def running(command, environment):
    with subprocess.Popen(command, env=os.environ | environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun must live to end its ranks.


@pytest.fixture
def vllm_command(tmp_path, monkeypatch):
    """`vllm` looks up the version of a package of that name, and this build has another."""
    record = tmp_path / "packages" / "vllm.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {importlib.metadata.version('vllm-cpu')}+cpu\n")
    monkeypatch.setenv("PYTHONPATH", str(record.parent), prepend=os.pathsep)


@pytest.mark.usefixtures("vllm_command")
@pytest.mark.parametrize(
    ("name", "pods"), [("jobset", jobset_pods), ("leaderworkerset", leaderworkerset_pods)]
)
def test_the_trainer_takes_the_engine_through_ten_versions(name, pods, tmp_path):
    objects = {body["kind"]: body for body in yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text())}
    engine_pods, trainer_pods = pods(objects)
    spec = objects["WeightSync"]["spec"]
    spec["rollouts"][0]["minReplicas"] = 1
    program = tmp_path / "trainer.py"
    program.write_text(objects["ConfigMap"]["data"]["trainer.py"])
    model = build("qwen3", 0)
    folder = save(model, save_tokenizer(tmp_path / "model"))

    with weightsync.local(spec, nodes=3) as cluster, contextlib.ExitStack() as stack:
        agents = iter(cluster.agents)
        replacements = {"Qwen/.*": [folder, *ENGINE_OPTIONS], "--tensor-parallel-size=.*": []}
        leader, *workers = (process_of(*pod, next(agents), replacements) for pod in engine_pods)
        for worker in workers:
            stack.enter_context(running(*worker))
        url = stack.enter_context(server(leader[0], tmp_path / "vllm.log", **leader[1]))
        before = logprobs(url, folder)

        replacements = {
            "--nproc-per-node=gpu": [f"--nproc-per-node={2 // len(trainer_pods)}"],
            "--master-addr=.*": ["--master-addr=127.0.0.1", f"--master-port={free_port()}"],
            "--standalone": ["--standalone", "--local-addr=127.0.0.1"],
            "/programs/trainer.py": [str(program)],
            "Qwen/.*": [folder, url],
            "http://.*": [],
        }
        trainers = [
            stack.enter_context(running(*process_of(*pod, next(agents), replacements)))
            for pod in trainer_pods
        ]
        assert [trainer.wait(600) for trainer in trainers] == [0] * len(trainers)

        assert (stamp(url), is_paused(url)) == (10, False)
        after = logprobs(url, folder)
        assert after != before
        assert distance(model, after) < 0.2, "ten small steps leave it near its checkpoint"
