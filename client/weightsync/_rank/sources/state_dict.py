"""Canonical names for a mapping's keys, where only the text can show a wrapper."""

import functools
import re

# DDP's `module` is missing on purpose: it is as likely to be the user's own submodule.
_TORCH_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PEFT_PREFIX = re.compile(r"(?:module\.)*base_model\.model\.")
_DEFAULT_ADAPTER = re.compile(r"\.default(?![^.])")


@functools.lru_cache(maxsize=8)
def canonical_names(keys: tuple[str, ...]) -> tuple[str | None, ...]:
    """Each key's name, or None if it is not synced."""
    names = [_TORCH_WRAPPER.sub("", key) for key in keys]
    stripped: list[str | None] = list(names)
    if all(_PEFT_PREFIX.match(name) for name in names):
        names = [_PEFT_PREFIX.sub(".", name, count=1) for name in names]
        present = set(names)
        stripped = [_without_peft(name, present) for name in names]
    return tuple(
        None if key.rpartition(".")[2] == "_extra_state" else name
        for key, name in zip(keys, stripped, strict=True)
    )


def _without_peft(name: str, present: set[str]) -> str | None:
    """`name` starts with a dot, so that every segment follows one."""
    if ".original_module." in name:
        if name.replace(".original_module.", ".modules_to_save.default.") in present:
            return None
        name = name.replace(".original_module.", ".")
    name = name.replace(".modules_to_save.default.", ".")
    name = name.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector.default")
    if _DEFAULT_ADAPTER.search(name) or ".lora_" in name:
        return _DEFAULT_ADAPTER.sub("", name)[1:]
    return re.sub(r"(?:\.token_adapter)?\.base_layer(?=\.)", "", name)[1:]
