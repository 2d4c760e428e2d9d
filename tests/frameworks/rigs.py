"""What the tests against real frameworks share. Each folder here runs in an environment of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,  # So two ranks repeat it.
    "head_dim": 32,
    "vocab_size": 1000,  # Engines pad it.
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
CONFIGS = {
    "llama": lambda **changes: transformers.LlamaConfig(**SIZES | changes),
    "qwen3": lambda **changes: transformers.Qwen3Config(**SIZES | {"tie_word_embeddings": True} | changes),
    "qwen3_moe": lambda **changes: transformers.Qwen3MoeConfig(**SIZES | EXPERTS | changes),
}
PROMPT = [5, 17, 400, 23, 999, 64, 8] * 24  # Longer than a block of the prefix cache.
SPEC = {"transfer": {"timeout": "120s"}}


def build(kind, seed, dtype=torch.bfloat16, **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](**changes), dtype=dtype)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms that are all ones could be swapped unseen.
            parameter.data.uniform_(0.5, 1.5)
    return model


def with_adapter(model, rank=8, **options):
    import peft

    options = {"r": rank, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).to(torch.bfloat16)


# PEFT's options that an engine must honour, and those that it must refuse, with what the error names.
ADAPTERS = [
    {"use_rslora": True, "lora_alpha": 8},
    {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {"down_proj": 8}, "lora_alpha": 16},
    {"target_modules": r".*\.1\..*(v_proj|up_proj)"},
    {"modules_to_save": ["norm"], "lora_alpha": 16},
]
UNSERVED_ADAPTERS = [({"use_dora": True}, "use_dora"), ({"lora_bias": True}, "lora_bias")]


def distance(model, logprobs):
    """Between the model's log-probabilities of the prompt and an engine's."""
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0, :-1]
    ours = logits.float().log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    return (ours - torch.tensor(logprobs)).abs().mean().item()


def save(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def save_tokenizer(folder):
    words = {f"w{number}": number for number in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return save(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special), folder)


def step(model, share=0.05):
    """Changes a few elements of each trained tensor by enough to change the answers."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += (torch.rand(parameter.shape) < share) * torch.randn(parameter.shape) * 0.3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def stream(url, body=None, timeout=120):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout)


def call(url, body=None, timeout=120):
    with stream(url, body, timeout) as reply:
        text = reply.read()
    return json.loads(text) if text[:1] in (b"{", b"[") else text


def refusal(url, body):
    with pytest.raises(urllib.error.HTTPError) as caught:
        call(url, body)
    return caught.value.read().decode()


@contextlib.contextmanager
def answering(ask):
    """Keeps a request in flight throughout the block, and gives the answers."""
    answers, done = [], threading.Event()

    def keep_asking():
        while not (done.is_set() and answers):
            answers.append(ask())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(keep_asking)
        try:
            yield answers
        finally:
            done.set()
    future.result()


@contextlib.contextmanager
def server(command, log, ready="/health", **environment):
    """Gives its URL once it answers. It is ended with all that it started."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    paths = environment.get("PYTHONPATH"), os.environ.get("PYTHONPATH")
    with open(log, "w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 600
        while True:
            assert process.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                call(url + ready, timeout=5)
                break
            time.sleep(0.5)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-6000:])
