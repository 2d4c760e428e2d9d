"""A real trainer and its engines take turns on one node."""

import contextlib
import copy
import ctypes
import mmap

import peft
import pytest
import torch
import transformers

from harness import bits, cluster, held, metric, poison, together
from weightsync import Publisher, Shard, Subscriber

CONFIG = transformers.LlamaConfig(
    vocab_size=2048,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    tie_word_embeddings=False,
)
SPECS = {
    "Full": {"transfer": {"mode": "Full"}},
    "Snapshot": {},
    "AdamW": {"transfer": {"detector": "AdamW"}},
    "LoRA": {"lora": {"mode": "Adapter"}},
}


def build(seed, lora, dtype):
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(CONFIG).to(dtype)
    return (
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        if lora
        else model
    )


def discard(model):
    """As an engine's sleep does: the addresses stay, and the kernel takes the pages back."""
    poison(model)
    for tensor in model.parameters():
        first = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            assert (
                ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
                == 0
            )


@contextlib.contextmanager
def offloaded(model):
    """The trainer's weights are elsewhere in the block, and at new addresses after it."""
    saved = [parameter.data.clone() for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data.untyped_storage().resize_(0)
    yield
    for parameter, data in zip(model.parameters(), saved, strict=True):
        parameter.data = data


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", SPECS)
def test_fifty_steps_are_bit_exact_in_one_models_worth_of_host_memory(kind, record_property):
    trainer = build(1, kind == "LoRA", torch.float32)
    engines = [build(seed, kind == "LoRA", torch.bfloat16).eval() for seed in (2, 3, 4)]
    reference = copy.deepcopy(engines[0])
    model_bytes = sum(parameter.nbytes for parameter in reference.parameters())
    optimizer = torch.optim.AdamW([p for p in trainer.parameters() if p.requires_grad], lr=1e-6)
    tokens = torch.arange(8)[None]
    most = 0
    with cluster(**SPECS[kind]) as c, Publisher(trainer, optimizer=optimizer) as publisher:
        agent = c.agents[0]
        subscribers = [Subscriber(engine) for engine in engines]
        for step in range(1, 51):
            trainer(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            published = publisher.publish(step)
            assert published.mode == ("full" if kind == "Full" or step == 1 else "delta"), published.reason
            most = max(most, held(agent) - held(agent, "window"))
            reference.load_state_dict(trainer.state_dict())
            expected = reference(tokens).logits
            with offloaded(trainer):
                for engine, subscriber in zip(engines, subscribers, strict=True):
                    report = subscriber.update()
                    assert (report.step, report.verified, report.repaired) == (step, "memory", 0)
                    assert all(
                        map(torch.equal, map(bits, engine.parameters()), map(bits, reference.parameters()))
                    )
                    logits = engine(tokens).logits
                    assert torch.equal(logits, expected)
                    assert subscriber.offload().wire_bytes == 0 or step == 1
                    discard(engine)
            tokens = logits.argmax(-1)
            most = max(most, held(agent) - held(agent, "window"))
        assert metric(agent, "fallbacks_total") == 0
    record_property("models", most / model_bytes)
    assert 1 <= most / model_bytes <= 1.1


@pytest.mark.sanitized
@pytest.mark.parametrize("mode", ["Delta", "Full"])
def test_replicas_of_other_shapes_than_the_trainer_share_the_one_copy(mode):
    whole = torch.randn(1200, 2048, dtype=torch.bfloat16)

    def ranks(count, axis, source):
        parts = [part.clone() for part in source.chunk(count, axis)]
        offsets = [[0, 0] for _ in parts]
        for rank, offset in enumerate(offsets):
            offset[axis] = rank * parts[0].shape[axis]
        return parts, [
            [Shard("w", part, offset, whole.shape)] for part, offset in zip(parts, offsets, strict=True)
        ]

    trained, sources = ranks(3, 0, whole)
    replicas = {
        axis_count: ranks(*axis_count, torch.zeros_like(whole)) for axis_count in [(1, 0), (2, 1), (4, 0)]
    }
    with cluster(transfer={"mode": mode}) as c:
        publishers = [Publisher(source, rank=rank, world_size=3) for rank, source in enumerate(sources)]
        subscribers = [
            Subscriber(target, replica=str(key), rank=rank, world_size=len(targets))
            for key, (_, targets) in replicas.items()
            for rank, target in enumerate(targets)
        ]
        for _ in range(3):
            for part in trained:
                bits(part)[::50] += 1
            together(*(publisher.publish for publisher in publishers))
            assert {report.verified for report in together(*(each.update for each in subscribers))} == {
                "memory"
            }
            for (_, axis), (parts, _) in replicas.items():
                assert torch.equal(bits(torch.cat(parts, axis)), bits(torch.cat(trained)))
            assert {report.verified for report in together(*(each.offload for each in subscribers))} == {"no"}
            for parts, _ in replicas.values():
                poison(dict(enumerate(parts)))
            assert whole.nbytes <= held(c.agents[0]) - held(c.agents[0], "window") <= 1.1 * whole.nbytes
