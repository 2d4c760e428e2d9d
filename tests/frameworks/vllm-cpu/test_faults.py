"""A real vLLM server with a draft model, whose trainer, agent or weights go away."""

import json
import urllib.error

import pytest

import weightsync
from harness import eventually
from restartable import Nodes
from rigs import build, call, refusal, save, step
from vllm_servers import answer, is_paused, probe, serve_with_probes, stamp
from weightsync import Driver, Publisher, VLLMServer

SPEC = {"transfer": {"timeout": "3s"}}


@pytest.fixture(scope="module")
def nodes():
    with Nodes(SPEC, 2) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def url(nodes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    draft = save(build("llama", 7, num_hidden_layers=1), folder / "draft")
    speculation = json.dumps({"method": "draft_model", "model": draft, "num_speculative_tokens": 2})
    model = save(build("llama", 0), folder / "model")
    with serve_with_probes(
        model, "--speculative-config", speculation, WEIGHTSYNC_SOCKET=nodes.agents[1].socket
    ) as url:
        yield url


@pytest.fixture
def trainer(url):
    model = build("llama", 0)
    with Publisher(model) as publisher:
        yield model, Driver(publisher, [VLLMServer(url)])


def sleep(url):
    call(f"{url}/sleep?level=2", {})
    probe(url, "discard_weights")


def test_an_engine_that_was_never_synced_wakes_only_after_a_sync(url, trainer):
    before = answer(url)
    sleep(url)
    assert "discarded before it joined" in refusal(f"{url}/wake_up", {})
    assert is_paused(url)
    trainer[1].sync()
    call(f"{url}/wake_up", {})
    assert answer(url) == before


def test_a_wake_with_no_sync_restores_the_draft_and_stamps_the_version(url, trainer):
    model, driver = trainer
    driver.sync()
    draft, before = probe(url, "sum_of_draft"), answer(url)
    sleep(url)
    step(model)
    version = driver.publisher.publish().version
    call(f"{url}/wake_up", {})
    assert (probe(url, "sum_of_draft"), stamp(url)) == (draft, version)
    woken = answer(url)
    driver.sync()
    assert before != woken == answer(url)


def test_a_draft_is_updated_by_a_trainer_that_has_it(url, trainer):
    model, driver = trainer
    driver.publisher.close()
    model.draft = build("llama", 8, num_hidden_layers=1)
    expected = pytest.approx(sum(each.double().sum().item() for each in model.draft.parameters()), rel=1e-12)
    assert float(probe(url, "sum_of_draft")) != expected
    with Publisher(model) as publisher:
        Driver(publisher, [VLLMServer(url)]).sync()
        assert float(probe(url, "sum_of_draft")) == expected


def test_a_server_whose_trainer_falls_silent_in_the_pause_resumes(url, trainer):
    (model, driver), server = trainer, VLLMServer(url)
    driver.sync()
    before = answer(url)
    step(model)
    version = driver.publisher.publish().version
    server.pause()
    call(f"{url}/start_weight_update", {})
    call(f"{url}/update_weights", {"update_info": {"min_version": version}})
    eventually(lambda: not is_paused(url), 20)
    assert stamp(url) == version
    resumed = answer(url)
    with pytest.raises(weightsync.Unavailable, match="ended its pause"):
        server.update(version)
    driver.sync()
    assert before != resumed == answer(url)


def test_without_its_agent_a_server_refuses_updates_and_sleep_and_goes_on_generating(url, nodes, trainer):
    driver = trainer[1]
    driver.sync()
    before = answer(url)
    nodes.kill(1)
    with pytest.raises(weightsync.Unavailable, match="no agent answers"):
        VLLMServer(url).update(1)
    with pytest.raises((weightsync.Unavailable, weightsync.Timeout)):
        driver.sync()
    assert not is_paused(url)
    with pytest.raises(urllib.error.HTTPError):
        sleep(url)
    assert not is_paused(url)
    assert answer(url) == before
    nodes.start(1)
    driver.sync()
    assert answer(url) == before
