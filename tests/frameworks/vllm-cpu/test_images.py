"""A real vLLM in this process, with a vision tower."""

import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file

import vllm
import weightsync
from rigs import CONFIGS, SPEC, save, save_tokenizer
from weightsync import Driver, Publisher, VLLMInProcess

IMAGE = 999


def test_an_image_is_encoded_again_after_an_update(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    torch.manual_seed(0)
    tower = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=tower,
        text_config=CONFIGS["llama"](architectures=["LlamaForCausalLM"]),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config).bfloat16()
    folder = save(model, save_tokenizer(tmp_path))
    # vLLM knows the tower by the names of the published checkpoints.
    file = tmp_path / "model.safetensors"
    state = {
        name.replace("tower.", "tower.vision_model."): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(state, file)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.AutoTokenizer.from_pretrained(folder),
        patch_size=8,
        vision_feature_select_strategy="default",
        image_token=f"w{IMAGE}",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)

    # vLLM builds the tower without its last norm, which Llava does not use. That needs no exclusion.
    with weightsync.local(SPEC):
        llm = vllm.LLM(
            folder,
            enforce_eager=True,
            max_model_len=128,
            max_num_seqs=2,
            kv_cache_memory_bytes=64 << 20,
            weight_transfer_config={"backend": "weightsync"},
        )

        def answer(cache_key):
            request = {
                "prompt_token_ids": [5, IMAGE, 6],
                "multi_modal_data": {"image": PIL.Image.linear_gradient("L").convert("RGB")},
                "multi_modal_uuids": {"image": [cache_key]},
            }
            sampling = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
            return llm.generate(request, sampling)[0].outputs[0].token_ids

        try:
            before = answer("seen")
            state["multi_modal_projector.linear_2.weight"].normal_()
            Driver(Publisher(state), [VLLMInProcess(llm)]).sync()
            assert before != answer("new") == answer("seen")
        finally:
            llm.llm_engine.engine_core.shutdown()
