"""A plug-in for tests. Each request leaves an entry in SGLang's cache of embeddings, as an image would."""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


def register():
    from sglang.srt.managers import mm_schedule

    def fill(*_):
        mm_schedule.embedding_cache.set(1, mm_schedule.EmbeddingResult(embedding=torch.ones(4)))

    def count(reply, *_):
        reply.internal_state["embeddings"] = len(mm_schedule.embedding_cache)

    HookRegistry.register(f"{SCHEDULER}.handle_generate_request", fill, HookType.AFTER)
    HookRegistry.register(f"{SCHEDULER}.get_internal_state", count, HookType.AFTER)
