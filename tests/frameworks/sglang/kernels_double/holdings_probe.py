"""A plug-in for tests. It reports a digest and the address of every tensor that each rank's models hold."""

import hashlib

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from families import held


def digest(tensor):
    return hashlib.sha256(tensor.flatten().contiguous().view(torch.uint8).numpy()).hexdigest()


def report(reply, scheduler, *_):
    updater = scheduler.weight_updater
    tensors = held(*(runner.model for _, runner in updater._select_runners()))
    ranks = [None] * updater.tp_cpu_group.size()
    own = {key: (digest(tensor), tensor.data_ptr()) for key, tensor in tensors.items()}
    torch.distributed.all_gather_object(ranks, own, updater.tp_cpu_group)
    reply.internal_state["holdings"] = ranks


def register():
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla

    # torch_native can only read the latent cache. This has prefill use it too, and so w_kc and w_vc.
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
    HookRegistry.register(
        "sglang.srt.managers.scheduler.Scheduler.get_internal_state", report, HookType.AFTER
    )
