"""`weightsync push`, with folders that transformers and PEFT have saved."""

import contextlib
import json
import random
import threading

import peft
import pytest
import safetensors.torch
import torch

import lora_models
import weightsync
from harness import background, bits, cluster, nudge, same, size, weights
from lora_models import adapt, logits, train
from weightsync import Publisher, Subscriber
from weightsync._safetensors.file import read_file


@contextlib.contextmanager
def following(engine, versions=1):
    """The engine takes that many versions, as its own loop would."""
    reports = []

    def follow():
        for _ in range(versions):
            reports.append(engine.update(reports[-1].version + 1 if reports else 1))

    future = background(follow)
    yield reports
    future.result()


def save(state, folder):
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(state, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("kind", "tied"), [("llama", False), ("llama", True), ("qwen3_moe", False)])
def test_a_sharded_checkpoint_goes_whole_and_the_next_as_a_delta(kind, tied, command, tmp_path):
    options = {"tie_word_embeddings": tied} | (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if "moe" in kind else {}
    )
    trained, served = (lora_models.base(kind, seed, torch.bfloat16, **options) for seed in (1, 2))
    with cluster(nodes=2) as c, following(Subscriber(served, socket=c.agents[1].socket), 2) as reports:
        results = []
        for step in 1, 2:
            nudge(dict(trained.named_parameters()), step)
            trained.save_pretrained(tmp_path / str(step), max_shard_size="20KB")
            assert (tmp_path / str(step) / "model.safetensors.index.json").exists()
            code, result, _ = command("push", tmp_path / str(step), "--step", step, "--json")
            assert code == 0
            assert same(served.state_dict(), trained.state_dict())
            results.append(result)
    assert [(each["mode"], each["step"]) for each in results] == [("full", 1), ("delta", 2)]
    assert results[1]["wire_bytes"] < results[0]["wire_bytes"] / 4
    assert [each["version"] for each in results[1]["replicas"]] == [2]
    assert [(report.mode, report.verified) for report in reports] == [("full", "memory"), ("delta", "memory")]


@pytest.mark.parametrize(
    "spec",
    [
        {"transfer": {"mode": "Full"}},
        {"transfer": {"detector": "AdamW"}},
        {"lora": {"mode": "Merged"}},
        {"trainer": {"backend": "verl", "strategy": "fsdp2"}},
    ],
)
def test_it_stands_in_for_any_trainer(spec, command, tmp_path):
    served = weights(0)
    with cluster(**spec), following(Subscriber(served), 2):
        for seed in 1, 2:
            code, output, _ = command(
                "push", save(weights(seed), tmp_path), "--timeline", tmp_path / "t.json"
            )
            assert (code, output.splitlines()[-1]) == (0, "1 of 1 replica updated.")
            assert same(served, weights(seed))
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_it_goes_on_from_a_trainers_snapshot_but_never_displaces_one_unasked(command, tmp_path):
    trained, served = weights(1), weights(0)
    with cluster(), Publisher(trained) as trainer, Subscriber(served) as engine:
        trainer.publish()
        engine.update()
        nudge(trained, 2)
        code, _, errors = command("push", save(trained, tmp_path))
        assert (code, "--replace-trainer" in errors) == (2, True)
        trainer.wait(1)
        code, result, _ = command("push", tmp_path, "--replace-trainer", "--no-wait", "--json")
        assert (code, result["mode"]) == (0, "delta")
        assert engine.update().wire_bytes < size(trained) / 10
        assert same(served, trained)


def test_it_fails_unless_every_replica_has_the_version(command, tmp_path):
    save(weights(1), tmp_path)
    with cluster(timeout="1500ms"):
        assert command("push", tmp_path)[::2] == (
            1,
            "weightsync: no replica has joined sync 'default'. Start the engines, or name servers with "
            "--vllm or --sglang.\n",
        )
        with Subscriber(weights(0), replica="idle"):
            code, output, errors = command("push", tmp_path)
        assert (code, output.splitlines()[-1]) == (1, "0 of 1 replica updated.")
        assert "default/idle is idle" in errors
        assert "0 of 1 replica at version 1" in errors, "it says what it waits for"
        engine = Subscriber(weights(0), replica="brief")
        threading.Timer(0.7, engine.close).start()
        code, _, errors = command("push", tmp_path)
        assert (code, "default/brief has gone" in errors) == (1, True)


def test_another_model_is_refused_and_disturbs_no_waiting_engine(command, tmp_path):
    served = {f"body.{name}": tensor for name, tensor in weights(0).items()}
    with cluster(), following(Subscriber(served, replica="a"), 2) as reports:
        assert command("push", save(weights(1), tmp_path), "--prefix", "body.")[0] == 0
        for state, cause in (
            (weights(1, rows=3), "the shape"),
            ({"big": weights(1)["big"]}, "needs body.count"),
        ):
            code, _, errors = command("push", save(state, tmp_path), "--prefix", "body.")
            assert (code, "nothing was published" in errors, cause in errors) == (2, True, True), errors
        assert command("push", save(weights(2), tmp_path), "--prefix", "body.")[0] == 0
    assert [report.version for report in reports] == [1, 2]


def test_a_checkpoint_must_have_its_configurations_layers(command, tmp_path):
    lora_models.base().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(num_hidden_layers=3))
    code, _, errors = command("plan", tmp_path)
    assert (code, "3 layers, and model.safetensors has no layer 2" in errors) == (2, True)


ADAPTERS = {
    "plain": ("llama", {}),
    "patterns": (
        "llama",
        {
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.v_proj": 3},
        },
    ),
    "embedding and head": (
        "llama",
        {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
    ),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "lora_only"}),
}


@pytest.mark.parametrize("mode", ["Adapter", "Merged"])
@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_folder_gives_what_its_trainer_would(case, mode, command, tmp_path):
    kind, options = ADAPTERS[case]
    lora_models.base(kind).save_pretrained(tmp_path / "base")
    trained = adapt(lora_models.base(kind), **options)
    train(trained, 3)
    trained.save_pretrained(tmp_path / "adapter", save_embedding_layers="embed" in case)
    served = lora_models.base(kind, seed=5)
    if mode == "Adapter":
        served = adapt(served, **options | {"lora_alpha": 1})
    with cluster(lora={"mode": mode}), Subscriber(served) as engine:
        with following(engine):
            assert command("push", tmp_path / "adapter", "--base", tmp_path / "base")[0] == 0
        torch.testing.assert_close(logits(served), logits(trained))
        with Publisher(trained) as trainer:
            trainer.publish()
            assert engine.update().wire_bytes == 0


def test_an_engines_adapter_loader_gets_the_folders_tensors_and_configuration(command, tmp_path):
    lora_models.base().save_pretrained(tmp_path / "base")
    trained = adapt(type(lora_models.base()).from_pretrained(tmp_path / "base"), lora_alpha=6)
    train(trained)
    trained.save_pretrained(tmp_path / "adapter")
    loaded = {}
    with cluster(lora={"mode": "Adapter"}), Subscriber({}, load=loaded.update) as engine:
        with following(engine):
            assert command("push", tmp_path / "adapter")[0] == 0
        assert engine.adapter_config["lora_alpha"] == 6
    saved = peft.get_peft_model_state_dict(trained)
    assert same(loaded, {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()})


def edit_json(path, change):
    body = json.loads(path.read_text())
    change(body)
    path.write_text(json.dumps(body))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path)


def swap(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def cut(path, end):
    path.write_bytes(path.read_bytes()[:end])


ONE, TWO = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
INDEX = "model.safetensors.index.json"
FAULTS = {
    "short by a byte": (lambda f: cut(f / TWO, -1), f"{TWO} is truncated"),
    "half a header": (lambda f: cut(f / ONE, 20), f"{ONE} is truncated"),
    "empty": (lambda f: cut(f / ONE, 0), f"{ONE} is truncated"),
    "too long": (
        lambda f: (f / TWO).write_bytes((f / TWO).read_bytes() + b"x"),
        "its header describes only",
    ),
    "a huge header": (lambda f: (f / TWO).write_bytes(b"\xff" * 64), "is not a safetensors file"),
    "a pointer": (
        lambda f: (f / TWO).write_text("version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
    ),
    "a name twice": (lambda f: swap(f / TWO, b'"small"', b'"count"'), "has count twice"),
    "a wrong shape": (
        lambda f: swap(f / TWO, b"[300]", b"[301]"),
        "small has the shape [301], and 600 bytes",
    ),
    "a negative shape": (lambda f: swap(f / TWO, b"[300]", b"[-30]"), "small has no valid shape"),
    "an overlap": (lambda f: swap(f / TWO, b"[8,608]", b"[7,607]"), "small begins at byte 7, and not 8"),
    "an unknown dtype": (lambda f: swap(f / TWO, b"BF16", b"BF17"), "the dtype BF17"),
    "a missing file": (lambda f: (f / TWO).unlink(), TWO),
    "the same with no index": (lambda f: [(f / name).unlink() for name in (ONE, INDEX)], ONE),
    "a missing tensor": (lambda f: edit_tensors(f / TWO, lambda t: t.pop("count")), "puts count in"),
    "an unlisted tensor": (
        lambda f: edit_json(f / INDEX, lambda j: j["weight_map"].pop("count")),
        "not list count",
    ),
    "a tensor twice": (
        lambda f: edit_tensors(f / ONE, lambda t: t.update(small=torch.ones(1))),
        "hold small",
    ),
    "half an index": (lambda f: cut(f / INDEX, 30), "is not JSON"),
    "no map": (lambda f: (f / INDEX).write_text("{}"), "needs a weight_map"),
    "another folder": (
        lambda f: edit_json(f / INDEX, lambda j: j["weight_map"].update(x="../x")),
        "outside its folder",
    ),
    "two saves": (lambda f: save(weights(2, rows=1), f), "holds both"),
    "pickles": (lambda f: [each.rename(each.with_suffix(".bin")) for each in list(f.iterdir())], "Pickled"),
}


def save_sharded(state, folder):
    files = {ONE: ["big"], TWO: ["small", "count"]}
    for name, keys in files.items():
        safetensors.torch.save_file({key: state[key] for key in keys}, folder / name)
    places = {key: name for name, keys in files.items() for key in keys}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


@pytest.fixture(scope="module")
def idle():
    """Two syncs, which no test may publish to."""
    with weightsync.cluster.Agent() as agent:
        weightsync.cluster.configure([agent], {"None": {}, "Merged": {"lora": {"mode": "Merged"}}})
        engines = [Subscriber(weights(0, rows=2), sync, socket=agent.socket) for sync in ("None", "Merged")]
        yield lambda sync: ("--socket", agent.socket, "--sync", sync, "--no-wait")
        assert [engine.update().version for engine in engines] == [0, 0]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_before_anything_is_published(fault, idle, command, tmp_path):
    damage, cause = FAULTS[fault]
    save_sharded(weights(1, rows=2), tmp_path)
    damage(tmp_path)
    for arguments in ("push", tmp_path, *idle("None")), ("plan", tmp_path):
        code, _, errors = command(*arguments)
        assert (code, cause in errors) == (2, True), errors


def test_a_file_reads_as_the_safetensors_package_reads_it_or_is_refused(tmp_path):
    dtypes = torch.bool, torch.uint8, torch.int16, torch.float8_e4m3fn, torch.float16, torch.float64
    state = {
        f"{dtype}{shape}": torch.ones(shape).to(dtype) for dtype in dtypes for shape in ((), (0, 2), (2, 3))
    }
    path, generator = save(state, tmp_path) / "model.safetensors", random.Random(1)
    assert same(read_file(path), state)
    clean, refused = path.read_bytes(), 0
    for number in range(300):
        data = bytearray(clean)
        data[generator.randrange(len(data))] = generator.choice(b'0123456789-.,"[]{}:\xff')
        (path := tmp_path / str(number)).write_bytes(data)
        try:
            found = read_file(path)
        except weightsync.SpecError:
            refused += 1
        else:
            assert same(found, safetensors.torch.load_file(path))
    assert 100 < refused < 300


def test_an_index_reads_alike_however_it_was_saved_and_data_need_not_be_aligned(command, tmp_path):
    trained, served = weights(1, rows=2), weights(0, rows=2)
    save_sharded(trained, tmp_path)
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent=2)
    (tmp_path / INDEX).write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    data = (tmp_path / TWO).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    (tmp_path / TWO).write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    with cluster(), following(Subscriber(served)):
        assert command("push", tmp_path)[0] == 0
    assert torch.equal(bits(served["small"]), bits(trained["small"]))
    assert same(served, trained)


CONFIG, FACTORS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def setting(**values):
    return lambda folder: edit_json(folder / CONFIG, lambda config: config.update(values))


ADAPTER_FAULTS = {
    "another rank": (setting(r=8), "the rank 8"),
    "a rank in words": (setting(r="four"), "needs numbers in r"),
    "a bad pattern": (setting(alpha_pattern={"(": 1}), "no regular expression"),
    "another tuner": (setting(peft_type="IA3"), "only LORA"),
    "an unknown option": (setting(layer_replication=[[0, 1]]), "sets layer_replication"),
    "a rewritten base": (setting(init_lora_weights="pissa"), "rewrites the base"),
    "dora, merged": (setting(use_dora=True), "cannot merge"),
    "a base on the hub": (setting(base_model_name_or_path="org/model"), "Pass --base"),
    "no B": (lambda f: edit_tensors(f / FACTORS, lambda t: t.pop(f"{Q}.lora_B.weight")), "and not model"),
    "no A": (lambda f: edit_tensors(f / FACTORS, lambda t: t.pop(f"{Q}.lora_A.weight")), "and not its A"),
    "truncated": (lambda f: cut(f / FACTORS, -4), "is truncated"),
    "another base": (
        lambda f: lora_models.base(hidden_size=16).save_pretrained(f.parent / "base"),
        "the base has the shape",
    ),
}


@pytest.mark.parametrize("fault", [*ADAPTER_FAULTS, "lora.mode"])
def test_a_faulty_adapter_is_refused_before_anything_is_published(fault, idle, command, tmp_path):
    damage, cause = ADAPTER_FAULTS.get(fault, (setting(), "Give the sync lora.mode"))
    lora_models.base().save_pretrained(tmp_path / "base")
    adapt(lora_models.base()).save_pretrained(tmp_path / "adapter")
    setting(base_model_name_or_path=str(tmp_path / "base"))(tmp_path / "adapter")
    damage(tmp_path / "adapter")
    code, _, errors = command(
        "push", tmp_path / "adapter", *idle("Merged" if fault in ADAPTER_FAULTS else "None")
    )
    assert (code, cause in errors) == (2, True), errors
