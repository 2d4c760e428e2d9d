"""TRL's GRPO trainer, in one process or in the ranks of a sharded one."""

import os

import datasets
import peft
import torch
import torch.distributed as dist

from rigs import PROMPT

STEPS = 3
SHARDINGS = {
    "zero3": {
        "deepspeed": {
            "train_batch_size": "auto",
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "bf16": {"enabled": "auto"},
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 200,
                "reduce_bucket_size": 100_000,
            },
        }
    },
    "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}},
}


def low_words(completion_ids, **_):
    return [sum(token < 500 for token in ids) / len(ids) for ids in completion_ids]


def distance(model, generation):
    """Between the model's log-probabilities and the engine's, for tokens that the engine draws."""
    prompt = PROMPT[:8]
    _, (tokens, *_), (theirs, *_), *_ = generation.generate([prompt], None, 1)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    ours = logits.float().log_softmax(-1)[range(len(tokens)), tokens]
    return (ours - torch.tensor(theirs).flatten()).abs().mean().item()


def trainer_of(folder, output, *, lora, **options):
    import trl

    import weightsync.frameworks.trl

    weightsync.frameworks.trl.enable()
    config = trl.GRPOConfig(
        output,
        use_vllm=True,
        vllm_max_model_length=64,
        max_steps=STEPS,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=16,
        report_to="none",
        save_strategy="no",
        **options,
    )
    return trl.GRPOTrainer(
        folder,
        low_words,
        config,
        datasets.Dataset.from_dict({"prompt": ["w5 w6 w7", "w8 w9"] * STEPS}),
        peft_config=peft.LoraConfig(r=8, lora_alpha=64, target_modules="all-linear") if lora else None,
    )


def shard_on_cpus(sharding):
    """Accelerate shards only on accelerators, so it is told that the CPU is one. The sharding is real."""
    import accelerate

    def set_device(state):
        state.device = torch.device("cpu")

    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = set_device
    if sharding == "zero3":
        os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
        import deepspeed

        # Its shared-memory all-reduce is only for inference, and would be compiled here.
        deepspeed.comm.torch.build_shm_op = lambda: None


def train_sharded(_, sharding, lora, folder, url, socket):
    """Gives the last update's report, and the distances to the engine before and after it."""
    os.environ["WEIGHTSYNC_SOCKET"] = socket
    shard_on_cpus(sharding)
    options = {"vllm_mode": "server", "vllm_server_base_url": url, "bf16": False, "optim": "adamw_torch"}
    trainer = trainer_of(folder, f"{folder}.out", lora=lora, **options | SHARDINGS[sharding])
    trainer.train()
    model, generation = trainer.model_wrapped, trainer.vllm_generation
    stale = distance(model, generation)
    generation.sync_weights()
    ((report,),) = generation.delivery.updated.values()
    held = sum(getattr(each, "ds_tensor", each).numel() for each in model.parameters())
    return report, stale, distance(model, generation), held
