"""What runs in a DeepSpeed rank. Only the ranks import DeepSpeed."""

import os
import types

import torch
import torch.distributed as dist

from partitioned import model_of
from weightsync._rank.views import Resolver


def start(_):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
    import deepspeed

    # Its shared-memory all-reduce is only for inference, and would be compiled here.
    deepspeed.comm.torch.build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")


def config_of(zero, dtype=None):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 10_000,
            **zero,
        },
    }


def engine_of(module, zero, dtype=None):
    import deepspeed

    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], lr=0.02)
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config_of(zero, dtype))[0]


def trainer(kind, adapter, zero, options):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=config_of(zero), enabled="zero_init" in options):
        module = model_of(kind, adapter=adapter)
    engine = engine_of(module, zero, options.get("dtype"))

    def step(loss):
        engine.backward(loss)
        engine.step()

    optimizers = {"wrapper": engine.optimizer, "torch": engine.basic_optimizer}
    source = module if "inner" in options else engine
    return {
        "model": engine,
        "step": step,
        "source": source,
        "optimizer": optimizers.get(options.get("optimizer")),
    }


def gathering(module, **options):
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(module.parameters()), **options)


def whole(module):
    with gathering(module):
        return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def resolve(source):
    views = Resolver(source, writable=False).resolve()
    return types.SimpleNamespace(infos=views.infos, tensors=[tensor.clone() for tensor in views.tensors])
