import os

# The frameworks stay on loopback and on the CPU, and compile nothing.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    MASTER_ADDR="127.0.0.1",
    RAY_USAGE_STATS_ENABLED="0",
    SGLANG_HOST_IP="127.0.0.1",
    TORCHDYNAMO_DISABLE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_USE_AOT_COMPILE="0",
)
