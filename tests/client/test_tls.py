"""Mutual TLS among agents, without Kubernetes."""

import contextlib
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

import weightsync
from harness import eventually, nudge, same, weights
from testbed.certificates import Authority
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, agent_binary

pytestmark = pytest.mark.sanitized
CURL_STREAM_ERROR = 92


class Certificates:
    def __init__(self, folder):
        self.authority = Authority(folder)
        self.agent = self.authority.issue(folder / "agent", "DNS:weightsync-agent")
        self.operator = self.authority.issue(
            folder / "operator", "DNS:weightsync-operator", usages="clientAuth"
        )


@pytest.fixture
def ours(tmp_path):
    return Certificates(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return Certificates(tmp_path / "theirs")


def secured(folder):
    return Agent(flags=["--tls-dir", str(folder)])


def run(*arguments, text=""):
    command = [agent_binary(), *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=30, check=False)


def configure(agents, folder=None, timeout="20s"):
    addresses = ",".join(agent.address for agent in agents)
    text = json.dumps({"default": {"transfer": {"timeout": timeout}}})
    return run("configure", "--agents", addresses, *(["--tls-dir", folder] if folder else []), text=text)


def trusting(folder, other):
    with (folder / "ca.crt").open("a") as file:
        file.write((other / "ca.crt").read_text())
    return folder


def call(agent, folder, method):
    """One gRPC call with an empty message, by curl. Returns the status's message, or what curl says."""
    host, port = agent.address.split(":")
    command = [
        "curl",
        "-sS",
        "-i",
        "--http2",
        "--noproxy",
        "*",
        "--cacert",
        folder / "ca.crt",
        "--data-binary",
        "@-",
    ]
    command += [
        "--cert",
        folder / "tls.crt",
        "--key",
        folder / "tls.key",
        "--resolve",
        f"weightsync-agent:{port}:{host}",
    ]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    url = f"https://weightsync-agent:{port}/weightsync.pb.Agent/{method}"
    for _ in range(20):
        result = subprocess.run([*command, url], input=bytes(5), capture_output=True, timeout=30, check=False)
        # A refusal may end the stream before curl has sent its message, and then curl drops the answer.
        if result.returncode != CURL_STREAM_ERROR:
            break
    return (result.stdout + result.stderr).decode(errors="replace")


def test_the_manuals_certificates_carry_a_sync(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/security.md").read_text()
    (recipe,) = [block for block in re.findall(r"```sh\n(.*?)```", manual, re.DOTALL) if "openssl" in block]
    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, check=True, capture_output=True)
    trainer, engine = weights(1), weights(0)
    with secured(tmp_path / "agent") as first, secured(tmp_path / "agent") as second:
        assert configure([first, second], tmp_path / "operator").returncode == 0
        with (
            Publisher(trainer, socket=first.socket) as sender,
            Subscriber(engine, socket=second.socket) as receiver,
        ):
            for mode in ("full", "delta"):
                nudge(trainer, 0)
                sender.publish()
                assert (receiver.update().mode, same(engine, trainer)) == (mode, True)


def test_each_identity_may_make_only_its_own_calls(ours):
    nobody = ours.authority.issue(ours.agent.parent / "nobody", "DNS:weightsync-operator.example")
    with secured(ours.agent) as agent:
        for methods, allowed, refused, name in [
            (["Configure", "Observe"], ours.operator, ours.agent, "weightsync-operator"),
            (["Attend"], ours.agent, ours.operator, "weightsync-agent"),
        ]:
            for method in methods:
                answer = call(agent, allowed, method)
                assert "HTTP/2 200" in answer
                assert "grpc-status: 7" not in answer
                for folder in (refused, nobody):
                    answer = call(agent, folder, method)
                    assert "grpc-status: 7" in answer
                    assert f"only a certificate for {name} may" in answer


def test_a_peer_without_a_certificate_is_refused_with_a_reason(ours, capfd):
    with secured(ours.agent) as agent:
        context = ssl.create_default_context(cafile=ours.agent / "ca.crt")
        context.set_alpn_protocols(["h2"])
        host, port = agent.address.split(":")
        with (
            context.wrap_socket(
                socket.create_connection((host, port)), server_hostname="weightsync-agent"
            ) as peer,
            contextlib.suppress(OSError),
        ):
            assert peer.recv(1) == b""
        assert "a peer that has no certificate" in configure([agent]).stderr
    assert "peer did not return a certificate" in capfd.readouterr().err


def test_a_mismatch_is_named(ours, theirs):
    with secured(ours.agent) as agent, Agent() as plain:
        assert "an authority that is not in ca.crt" in configure([agent], theirs.operator).stderr
        assert "another authority" in configure([agent], trusting(theirs.operator, ours.agent)).stderr
        assert "does not speak TLS" in configure([plain], ours.operator).stderr
        assert "must have the DNS name weightsync-operator" in configure([agent], ours.agent).stderr


def test_an_agent_of_another_authority_cannot_join(ours, theirs):
    trusting(theirs.agent, ours.agent)
    trusting(ours.operator, theirs.operator)
    with secured(ours.agent) as coordinator, secured(theirs.agent) as stranger:
        assert configure([coordinator, stranger], ours.operator, timeout="1s").returncode == 0
        with pytest.raises(weightsync.Unavailable, match="one from another authority"):
            Subscriber(weights(0, rows=1), socket=stranger.socket)


def test_rotated_files_are_used_and_old_ones_are_not(ours, theirs, tmp_path):
    (link := tmp_path / "mounted").symlink_to(ours.agent)
    with secured(link) as agent:
        assert configure([agent], ours.operator).returncode == 0
        (tmp_path / "next").symlink_to(theirs.agent)
        os.replace(tmp_path / "next", link)
        eventually(lambda: configure([agent], theirs.operator).returncode == 0)
        assert configure([agent], trusting(ours.operator, theirs.agent)).returncode == 1


def test_files_that_cannot_work_are_refused_at_the_start(ours, theirs, tmp_path):
    client_only = ours.authority.issue(tmp_path / "client", "DNS:weightsync-agent", usages="clientAuth")
    for number, (replaced, cause) in enumerate(
        [
            ({"tls.key": None}, "tls.key: No such file"),
            ({"tls.crt": ours.agent / "tls.key"}, "tls.crt holds no PEM certificate"),
            ({"tls.key": ours.agent / "tls.crt"}, "holds no PEM key"),
            ({"tls.key": theirs.agent / "tls.key"}, "is not the key of"),
            ({"ca.crt": theirs.agent / "ca.crt"}, "does not verify against"),
            (
                {name: ours.operator / name for name in ("tls.crt", "tls.key")},
                "must have the DNS name weightsync-agent",
            ),
            ({name: client_only / name for name in ("tls.crt", "tls.key")}, "purpose"),
        ]
    ):
        folder = shutil.copytree(ours.agent, tmp_path / str(number))
        for name, source in replaced.items():
            shutil.copy(source, folder / name) if source else (folder / name).unlink()
        result = run("--socket", tmp_path / "s", "--listen", "127.0.0.1:0", "--tls-dir", folder)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
