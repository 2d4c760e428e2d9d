"""Small real PEFT models, and what the LoRA tests do with them."""

import warnings

import peft
import torch
import transformers
from torch import nn

PROMPT = torch.tensor([[1, 5, 9, 2, 7, 3]])
ONES = torch.ones(1, 2)


def base(kind="llama", seed=0, dtype=torch.float32, **options):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 50}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    options = {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None, **options}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def adapt(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns of much that these tests do on purpose.
        config = peft.LoraConfig(
            **{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], **options}
        )
        return peft.get_peft_model(model, config).eval()


def train(model, steps=1, tokens=PROMPT):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    for _ in range(steps):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def perturb(model):
    """Stands in for training, and takes less time."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=PROMPT).logits


def frozen(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if not p.requires_grad}


def nbytes(model, *, trained):
    return sum(p.nbytes for p in model.parameters() if p.requires_grad == trained)


class Line(nn.Module):
    """One output from two inputs, with W = 0."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(self.proj.weight)

    def forward(self, x):
        return self.proj(x)


def adapted_line(alpha=2):
    return adapt(Line(), r=1, lora_alpha=alpha, target_modules=["proj"])


def set_factors(model, b):
    """With A = [1, 2] and alpha 2, the answer to [1, 1] is 6b. FSDP2 leaves one rank no rows."""
    for factor, values in (model.proj.lora_A, [[1.0, 2.0]]), (model.proj.lora_B, [[b]]):
        weight = factor["default"].weight.detach()
        local = weight.to_local() if hasattr(weight, "to_local") else weight
        local.copy_(torch.tensor(values)[: len(local)])


@torch.no_grad()
def answer(model):
    return model(ONES).item()


def peft_loader(model, prefix="base_model.model."):
    def load(weights):
        return peft.set_peft_model_state_dict(model, {prefix + name: tensor for name, tensor in weights})

    return load


MOE = {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GPT_OSS = {"kind": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
LLAMA4 = {"kind": "llama4_text", "num_local_experts": 4, "intermediate_size_mlp": 40, "head_dim": 8}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# By name: the base's kind and options, and the adapter's.
OPTIONS = {
    "plain": ({}, {}),
    "rslora": ({}, {"use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.self_attn\.q_proj": 40}}),
    "conv1d_and_linear": ({"kind": "gpt2"}, {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    "embedding": ({}, {"target_modules": ["embed_tokens", "o_proj"]}),
    "scaled_embedding": ({"kind": "gemma3_text", "head_dim": 8}, {"target_modules": ["embed_tokens"]}),
    "all_biases": ({"attention_bias": True}, {"bias": "all"}),
    "own_biases": ({"attention_bias": True}, {"bias": "lora_only"}),
    "lora_bias": ({"attention_bias": True}, {"lora_bias": True}),
    "modules_to_save": ({}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied_head": ({"tie_word_embeddings": True}, {}),
    "pissa": ({}, {"init_lora_weights": "pissa"}),
    "dora": ({"attention_bias": True}, {"use_dora": True}),
    "dora_conv1d": ({"kind": "gpt2"}, {"use_dora": True, "target_modules": ["c_attn", "c_proj"]}),
    "dora_embedding": ({}, {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]}),
    "experts": (MOE, EXPERTS),
    "interleaved_experts": (GPT_OSS, EXPERTS),
    "transposed_experts": (LLAMA4, EXPERTS),
    "renamed_in_checkpoint": ({"kind": "gpt_neox"}, {"target_modules": ["dense", "lm_head", "embed_out"]}),
}
