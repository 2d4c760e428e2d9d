"""A worker extension that lets vLLM choose its CPU kernels for block FP8 and MXFP4.

It asks for AMX, yet they also run with AVX512-BF16 alone.
"""

from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_: (True, None))
for _experts in cpu_moe.CPUExpertsFp8, cpu_moe.CPUExpertsMxfp4:
    _experts._supports_current_device = staticmethod(lambda: True)


class Extension:
    pass
