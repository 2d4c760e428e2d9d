"""How frameworks' tensors map to boxes of canonical tensors."""

from weightsync.layouts.converter.learn import converted
from weightsync.layouts.discovery import EngineLayout, discover
from weightsync.layouts.engines import sglang, vllm
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.mcore import megatron

__all__ = ["EngineLayout", "Manifest", "converted", "discover", "megatron", "sglang", "vllm"]
