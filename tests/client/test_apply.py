"""`weightsync apply` and `weightsync delete`, on real agents."""

import json
import socket
import subprocess
import sys

import pytest

from harness import nudge, same, weights
from testbed.certificates import Authority
from weightsync import Publisher, SpecError, Subscriber, Unavailable, cli
from weightsync.cluster import Agent
from weightsync.commands.resource_files.resources import read_resources

pytestmark = pytest.mark.sanitized

HEAD = "apiVersion: weightsync.io/v1alpha1\nkind: WeightSync\n"
SPEC = {"rollouts": [{"name": "acteurs-é"}], "transfer": {"timeout": "20s"}}
OBJECT = {
    "apiVersion": "weightsync.io/v1alpha1",
    "kind": "WeightSync",
    "metadata": {"name": "a"},
    "spec": SPEC,
}
PLAIN = (
    HEAD + "metadata:\n  name: a\nspec:\n  rollouts:\n  - name: acteurs-é\n  transfer:\n    timeout: 20s\n"
)


def resource(name, spec="{transfer: {timeout: 20s}}"):
    return f"---\n{HEAD}metadata: {{name: {name}}}\nspec: {spec}\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, name="job.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def run(capfd):
    def run(*arguments, agents):
        code = cli.main([*map(str, arguments), "--agents", ",".join(agent.address for agent in agents)])
        output, errors = capfd.readouterr()
        assert "Sanitizer" not in errors
        return code, output.splitlines(), errors

    return run


@pytest.fixture
def agents():
    with Agent() as first, Agent() as second:
        yield [first, second]


def serves(agent, sync):
    try:
        Subscriber(weights(0, rows=1), sync, socket=agent.socket).close()
    except SpecError as error:
        if "has no sync" not in str(error):
            raise
        return False
    return True


def test_a_sync_is_applied_changed_and_deleted(agents, write, run):
    job = "apiVersion: batch/v1\nkind: Job\nmetadata: {name: grpo}\n"
    code, lines, errors = run("apply", "-f", write(job + resource("grpo")), agents=agents)
    assert (code, lines) == (0, ["grpo created"])
    assert errors == 'weightsync: job.yaml:1: skipped "Job", which is not a WeightSync\n'

    trainer, engine = weights(0), weights(1)
    with (
        Publisher(trainer, "grpo", socket=agents[0].socket) as publisher,
        Subscriber(engine, "grpo", socket=agents[1].socket) as subscriber,
    ):

        def step(seed):
            nudge(trainer, seed)
            report = subscriber.update(publisher.publish().version)
            assert same(engine, trainer)
            return report.version, report.mode, report.verified

        assert step(1) == (1, "full", "memory")
        changed = write(resource("grpo", "{transfer: {timeout: 20s}, checker: {verifyEvery: 0}}"))
        assert run("apply", "-f", changed, agents=agents[::-1]) == (0, ["grpo configured"], "")
        assert step(2) == (2, "delta", "no")
        assert run("delete", "grpo", agents=agents) == (0, ["grpo deleted"], "")
        with pytest.raises((SpecError, Unavailable), match="grpo"):
            publisher.publish()
    assert not any(serves(agent, "grpo") for agent in agents)


def test_other_syncs_stay_unless_pruned(agents, write, run):
    assert run("apply", "-f", write(resource("a") + resource("b")), agents=agents)[0] == 0
    assert run("apply", "-f", write(resource("c")), agents=agents)[0] == 0
    assert all(serves(agents[1], name) for name in "abc")
    code, lines, _ = run("apply", "-f", write(resource("a")), "--prune", agents=agents)
    assert (code, sorted(lines)) == (0, ["a configured", "b deleted", "c deleted"])
    assert [serves(agents[1], name) for name in "abc"] == [True, False, False]


def test_both_say_what_they_did_as_json(agents, write, command):
    options = "--agents", agents[0].address, "--json"
    assert command("apply", "-f", write(PLAIN), *options)[:2] == (0, [{"sync": "a", "result": "created"}])
    assert command("delete", "a", *options)[:2] == (0, [{"sync": "a", "result": "deleted"}])


def test_bad_input_changes_nothing(agents, write, run):
    assert run("apply", "-f", write(resource("old")), agents=agents)[0] == 0
    for bad, cause in [
        (resource("b", "{trainer: {backend: verl, expertParallel: 2}}"), "needs backend: miles"),
        (resource("b", "{transfer: {timeOut: 1s}}"), "Did you mean timeout?"),
        (resource("b", "{transfer: {transport: Beam}}"), "spec.transfer.transport"),
        (resource("B"), "metadata.name must be"),
    ]:
        code, lines, errors = run("apply", "--prune", "-f", write(resource("new") + bad), agents=agents)
        assert (code, lines) == (2, [])
        assert errors.startswith("weightsync: job.yaml:7: ")
        assert cause in errors
    code, lines, errors = run("delete", "old", "new", agents=agents)
    assert (code, lines, 'no agent has a sync "new"' in errors) == (2, [], True)
    assert [(serves(agent, "old"), serves(agent, "new")) for agent in agents] == [(True, False)] * 2


def test_a_dead_agent_fails_apply_but_does_not_hold_up_delete(agents, write, run):
    assert run("apply", "-f", write(resource("a")), agents=agents)[0] == 0
    dead, live = agents
    dead.close()
    host, _, port = dead.address.rpartition(":")
    # Bound and not listening, the port stays dead.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, int(port)))
        for command in (["apply", "-f", write(resource("b"))], ["delete", "a"]):
            code, _, errors = run(*command, agents=agents)
            assert (code, dead.address in errors) == (1, True)
    assert (serves(live, "a"), serves(live, "b")) == (False, False)


def test_with_tls_only_the_operators_certificate_applies(tmp_path, write, run):
    authority = Authority(tmp_path / "ca")
    theirs = authority.issue(tmp_path / "agent", "DNS:weightsync-agent")
    ours = authority.issue(tmp_path / "operator", "DNS:weightsync-operator", usages="clientAuth")
    foreign = Authority(tmp_path / "other").issue(tmp_path / "foreign", "DNS:weightsync-operator")
    apply = ["apply", "-f", write(resource("grpo"))]
    with Agent(flags=["--tls-dir", str(theirs)]) as first, Agent(flags=["--tls-dir", str(theirs)]) as second:
        agents = [first, second]
        assert run(*apply, agents=agents)[:2] == (1, [])
        assert run(*apply, "--tls-dir", foreign, agents=agents)[:2] == (1, [])
        code, _, errors = run(*apply, "--tls-dir", theirs, agents=agents)
        assert (code, "weightsync-operator" in errors) == (2, True)
        assert run(*apply, "--tls-dir", "absent", agents=agents)[:2] == (2, [])
        assert run(*apply, "--tls-dir", ours, agents=agents)[:2] == (0, ["grpo created"])
        trainer, engine = weights(0), weights(1)
        with (
            Publisher(trainer, "grpo", socket=first.socket) as publisher,
            Subscriber(engine, "grpo", socket=second.socket) as subscriber,
        ):
            subscriber.update(publisher.publish().version)
        assert same(engine, trainer)
        assert run("delete", "grpo", "--tls-dir", ours, agents=agents)[:2] == (0, ["grpo deleted"])


def test_files_folders_and_standard_input_add_up(agents, write, tmp_path):
    (tmp_path / "jobs/deeper.yaml").mkdir(parents=True)
    write(json.dumps(OBJECT), "jobs/a.json")
    write(resource("b"), "jobs/b.yml")
    write("Not: [YAML", "jobs/README.md")
    write(resource("deeper"), "jobs/deeper.yaml/c.yaml")
    command = [
        sys.executable,
        "-m",
        "weightsync",
        "apply",
        "-f",
        "jobs",
        "-f",
        write(resource("c")),
        "-f",
        "-",
    ]
    command += ["--agents", f"{agents[0].address}, {agents[1].address},"]
    result = subprocess.run(command, input=resource("d"), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "".join(f"{name} created\n" for name in "abcd"))
    assert serves(agents[1], "d")


FORMS = {
    "crlf": PLAIN.replace("\n", "\r\n"),
    "bom": PLAIN.encode("utf-8-sig"),
    "joined boms": "\ufeffkind: Job\n\ufeff---\n\ufeff" + PLAIN,
    "utf-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "utf-16 with no mark": PLAIN.encode("utf-16-le"),
    "utf-32": PLAIN.encode("utf-32"),
    "an anchor defined twice": PLAIN.replace(
        "name: a\n", "name: a\n  uid: &t 1s\n  selfLink: &t 20s\n"
    ).replace("timeout: 20s", "timeout: *t"),
    "comments and empty documents": f"# é\n---\n--- # none\n{PLAIN}...\n---\n",
    "flow": json.dumps(OBJECT).replace('"kind"', "kind"),
    "json": json.dumps({**OBJECT, "metadata": {"name": "a", "annotations": {"a": "😀"}}}, indent="\t"),
    "json stream": '{"kind": "Job"}\n' + json.dumps(OBJECT),
    "list": json.dumps({"apiVersion": "v1", "kind": "List", "items": [{"kind": "Job"}, OBJECT]}),
    "typed list": json.dumps(
        {"apiVersion": "weightsync.io/v1alpha1", "kind": "WeightSyncList", "items": [OBJECT]}
    ),
    "anchors": HEAD + "metadata: {name: a, labels: &l {timeout: 1s}, annotations: &a {name: acteurs-é}}\n"
    "spec: {rollouts: [*a], transfer: {<<: *l, timeout: 20s}}",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_reads_alike(form, write):
    assert read_resources([write(FORMS[form])]).specs == {"a": SPEC}


def laughs(merge):
    lines = ["a0: &a0 {k: v}"]
    for level in range(1, 40):
        repeats = f"[*a{level - 1}, *a{level - 1}]"
        lines.append(f"a{level}: &a{level} " + (f"{{<<: {repeats}}}" if merge else repeats))
    return "\n".join(lines)


FAULTS = [
    ("", "there is no resource of kind WeightSync in job.yaml"),
    ("kind: Job", "there is no resource of kind WeightSync"),
    ("kind: List\nitems: []", "there is no resource of kind WeightSync"),
    ("transfer: {mode: Full}", "job.yaml:1: this is not a resource"),
    (PLAIN + "---\n- a", "job.yaml:11: this is not a resource"),
    ("kind: List\nitems: [{kind: Job}, 3]", "job.yaml:1: items[1]: this is not a resource"),
    ("kind: List\nitems: 3", "must be a list"),
    ("kind: list\nitems: []", "only from a document of kind List"),
    (PLAIN.replace("WeightSync", "Weightsync"), 'kind must be WeightSync, not "Weightsync"'),
    (PLAIN.replace("WeightSync", "WeightSyncs"), "kind must be WeightSync"),
    (PLAIN.replace("v1alpha1", "v1"), 'apiVersion must be weightsync.io/v1alpha1, not "weightsync.io/v1"'),
    (PLAIN.partition("\n")[2], "apiVersion must be weightsync.io/v1alpha1, not empty"),
    (HEAD, "metadata.name is missing"),
    (resource("2026"), "metadata.name must be text, not 2026. Quote it"),
    (resource("a/b"), "metadata.name must be up to 253"),
    (resource("a" * 254), "metadata.name must be up to 253"),
    (
        resource("a, namespace: b") + resource("a"),
        'job.yaml:7: "a" is also the name of the WeightSync at job.yaml:2',
    ),
    (PLAIN.replace("  transfer:", "transfer:"), 'the resource has no field "transfer"'),
    (PLAIN.replace("kind:", "Kind:"), 'no field "Kind". Did you mean kind?'),
    (PLAIN.replace("apiVersion", "apiversion"), "Did you mean apiVersion?"),
    (PLAIN.replace("spec:", "sepc:"), "Did you mean spec?"),
    (PLAIN.replace("  name: a", "  Name: a"), 'metadata has no field "Name". Did you mean name?'),
    (PLAIN.replace("spec:\n", ""), 'metadata has no field "rollouts"'),
    (PLAIN + PLAIN, "job.yaml:10: the key 'apiVersion' is repeated"),
    ('{"kind": "a",\n"kind": "b"}', "job.yaml:2: the key 'kind' is repeated"),
    ('{"kind": "a"\n"spec": {}}', "job.yaml:2: this is not valid YAML"),
    (PLAIN.replace("    timeout", "\ttimeout"), "Indent with spaces, not tabs"),
    (PLAIN.replace("apiVersion: ", "apiVersion:\xa0"), "non-breaking space"),
    (resource("a", "{transfer: {exclude: [*bias]}}"), "job.yaml:5: *bias names no anchor"),
    (resource("a", "{transfer: {exclude: [*.bias]}}"), "job.yaml:5: this is not valid YAML"),
    ("a: &a [*a]", "job.yaml:1: *a names no anchor"),
    ("a: &a {b: 1}\nc: {b: 2, <<: *a}", "job.yaml:2: << also sets 'b'"),
    ("<<: a", "<< takes a mapping"),
    ("name: {{ name }}", "job.yaml:1: a key must be text"),
    ("a: !!python/name:int", "the tag 'tag:yaml.org,2002:python/name:int' is not supported"),
    ("a: .inf", "job.yaml:1: .inf is not a finite number"),
    (PLAIN.encode("latin-1"), "job.yaml:7: this is not UTF-8"),
    (PLAIN.replace("é", "\0"), r"job.yaml:7: '\x00' is not text"),
    ("a: {1: x, '1': y}", "job.yaml:1: the key '1' is repeated"),
    ("a: &a {b: 1}\nc: &c {<<: *a}\nd: {b: 2, <<: *c}", "job.yaml:3: << also sets 'b'"),
    (laughs(merge=False), "too many values"),
    (laughs(merge=True), "too many values"),
    ("a: &a " + "x" * 100_000 + "\nb: [" + "*a," * 200 + "]", "job.yaml:2: the file holds too many values"),
    ("[" * 200, "job.yaml:1: this is nested more than 100 levels"),
    ('{"a":' * 100_000, "job.yaml:1: this is nested more than 100 levels"),
    ("[" * 100_000, "job.yaml:1: "),
    (b" " * (17 << 20), "job.yaml is larger than the limit, 16 MiB"),
]


@pytest.mark.parametrize(("content", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_faulty_file_is_refused_with_its_place(content, cause, write):
    with pytest.raises(SpecError) as raised:
        read_resources([write(content)])
    assert cause in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["apply", "--agents", "127.0.0.1:1"], "required: -f"),
        (
            ["apply", "-f", "absent.yaml", "--agents", "127.0.0.1:1"],
            "cannot read 'absent.yaml': No such file",
        ),
        (["apply", "-f", "job.yaml", "--agents", ","], "--agents: it is empty"),
        (["apply", "-f", "job.yaml", "--agents", "127.0.0.1"], "127.0.0.1"),
        (["apply", "-f", "job.yaml", "--agents", "127.0.0.1:1", "--tls-dir", ""], "--tls-dir: it is empty"),
        (["delete", "", "--agents", "127.0.0.1:1"], "NAME: it is empty"),
    ],
)
def test_usage(arguments, cause, write, capfd):
    write(PLAIN)
    with pytest.raises(SystemExit, match=r"^2$"):
        sys.exit(cli.main(arguments))
    assert cause in capfd.readouterr().err


def test_a_change_that_an_agent_cannot_save_comes_with_a_warning(write, run, tmp_path):
    with Agent(flags=["--state-dir", str(tmp_path / "state")]) as agent:
        (blocker := tmp_path / "state/state.json.new").mkdir()
        code, output, errors = run("apply", "-f", write(resource("a")), agents=[agent])
        assert (code, output) == (0, ["a created"])
        assert f"warning: the agent at {agent.address} will lose this change if it restarts" in errors
        blocker.rmdir()
        assert "warning" not in run("apply", "-f", "job.yaml", agents=[agent])[2]
