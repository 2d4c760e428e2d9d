"""A double of SGLang's compiled kernels, whose wheel needs a GPU driver to import. Calling one raises."""

import importlib.machinery
import importlib.metadata
import sys

import torch

__path__ = [str(importlib.metadata.distribution("sglang-kernel").locate_file("sgl_kernel"))]
# SGLang's weight checker, its release of memory and its adapters call these on a CPU too.
torch.Tensor.cuda = lambda tensor: tensor
torch.cuda.synchronize = lambda *_: None
torch.Tensor.pin_memory = lambda tensor: tensor


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


for _name in "tensor", "empty", "zeros":
    setattr(torch, _name, _unpinned(getattr(torch, _name)))


class _Kernel:
    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, name):
        return __getattr__(name)

    def __call__(self, *_, **__):
        raise NotImplementedError(f"sgl_kernel.{self.__name__} is a double")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Kernel(name)


# Qwen3.5's modules and the attention backend intel_amx look these up as they start.
for _name in (
    "decode_attention_cpu",
    "extend_attention_cpu",
    "flash_attn_varlen_func",
    "fused_gdn_gating_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_sigmoid_mul_cpu",
):
    setattr(torch.ops.sgl_kernel, _name, _Kernel(_name))


def copy_all_layer_kv_cache_cpu(_pointers, _strides, targets, sources):
    """A server with a draft warms this up with a copy of one slot onto itself."""
    if not torch.equal(targets, sources):
        raise NotImplementedError("sgl_kernel.copy_all_layer_kv_cache_cpu is a double")


class _Submodules:
    def find_spec(self, name, *_):
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type"  # That is plain Python.
            else None
        )

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.insert(0, _Submodules())
