"""Finds the megatron-core options that a mapping does not expect, unless they are known to be harmless."""

import dataclasses
import fnmatch
from types import SimpleNamespace
from typing import Any

# As of megatron-core 0.16 and 0.21.
_HARMLESS = (
    # The parallelism that is mapped, and what moves only activations or gradients.
    """
    tensor_model_parallel_size pipeline_model_parallel_* virtual_pipeline_model_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size *tensor_parallel_num_weight_shards
    tensor_parallel_num_sequence_shards num_layers_in_*_pipeline_stage account_for_*_in_pipeline_split
    sequence_parallel *context_parallel* cp_comm_type *_cp_mode *_cp_layout max_seq*
    sequence_packing_scheduler pad_packed_seq_alignment variable_seq_lengths
    microbatch_group_size_per_vp_stage pipeline_dtype tp_comm_* overlap_* batch_p2p_* use_ring_exchange_p2p
    async_tensor_model_parallel_allreduce deallocate_pipeline_outputs *wgrad*
    ep_overlap_early_attn_memory_release high_priority_a2a_comm_stream symmetric_ar_type
    nccl_all_reduce_for_prefill clone_scatter_output_in_embedding
    """,
    # The architecture, which the engine takes from the checkpoint's configuration.
    """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels normalization
    layernorm_epsilon gated_linear_unit activation_func add_bias_linear add_qkv_bias qk_layernorm
    softmax_scale window_size window_attn_skip_freq no_rope_freq mrope_section num_moe_experts
    moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_* *_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim attention_latent_norm_epsilon
    rope_type rotary_base rotary_percent rotary_scaling_factor original_max_position_embeddings beta_fast
    beta_slow mscale mscale_all_dim
    """,
    # How it starts and is trained.
    """
    perform_initialization use_cpu_initialization *init_method* init_model_with_meta_device *_func *_dropout
    timers barrier_with_L1_time config_logger_dir test_mode calculate_per_token_loss qk_clip*
    log_max_attention_logit *_rng_tracker moe_*_loss_coeff moe_input_jitter_eps moe_enable_routing_replay
    moe_per_layer_logging moe_token_drop* moe_expert_*capacity_factor moe_pad_*
    hetereogenous_dist_checkpoint mtp_detach_heads mtp_kd_* mtp_standalone freeze_base_model_for_mtp
    """,
    # Precision, kernels and memory.
    """
    fp16 bf16 params_dtype *autocast* fp32_residual_connection attention_softmax_in_fp32 deterministic_mode
    apply_query_key_layer_scaling disable_bf16_reduced_precision_matmul fp8 fp8_recipe*
    fp8_quantizer_factory fp8_margin fp8_interval fp8_amax_* fp8_*_attention fp8_output_proj fp4 fp4_recipe*
    fp4_quantizer_factory tp_only_amax_red first_last_layers_bf16 num_layers_at_*_in_bf16
    activation_func_fp8_input_store quant_recipe *kitchen* transformer_impl attention_backend flash_*
    batch_invariant_* *_fusion cross_entropy_* persist_layer_norm memory_efficient_layer_norm
    fused_single_qkv_rope fused_residual_rmsnorm disable_parameter_transpose_cache mlp_chunks_for_*
    *cuda_graph* *recompute* distribute_saved_activations *offload* inference_*
    use_inference_optimized_layers moe_grouped_gemm moe_shared_expert_overlap moe_token_dispatcher_type
    moe_flex_dispatcher_* moe_*deepep* moe_*hybridep* moe_ncclep_* moe_paged_stash* moe_dispatch_fwd_dtype
    moe_combine_bwd_dtype moe_ep_invariant_combine rmsnorm_impl use_fused_* keep_mtp_in_bf16
    mla_proj_use_quantization num_microbatches_with_partial_activation_checkpoints
    """,
    # The settings of features whose own switch is refused.
    """
    mtp_*loss* mup_* dsa_* csa_* gdn_* gdp_* mhc_* linear_* mamba_* use_mamba_mem_eff_path
    """,
)
# Their checkpoints pair a head's neighbouring rows for the rotation too. Others pair its two halves.
_INTERLEAVED_ROTARY = ("ernie4_5", "ernie4_5_moe", "helium")


def unexpected(config: Any, checkpoint: Any, expected: Any = None) -> str:
    """The first option of `config` that differs from those `expected`, or from the defaults."""
    harmless = " ".join(_HARMLESS).split()
    if expected is not None:
        # A trainer may leave out the checkpoint's MTP layers. Bridge sets the others as it builds a model.
        harmless += "mtp_num_layers", "mtp_hybrid_override_pattern", "is_hybrid_model"
    elif getattr(checkpoint, "model_type", None) in _INTERLEAVED_ROTARY:
        expected = SimpleNamespace(rotary_interleaved=True)
    # Subclasses such as Megatron-Bridge's add fields for their own use, which megatron-core does not read.
    own = next(cls for cls in type(config).__mro__ if cls.__module__.startswith("megatron.core."))
    for field in dataclasses.fields(own):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value, usual = getattr(config, field.name), getattr(expected, field.name, default)
        differs = value != usual and bool(value or usual)
        if differs and not any(fnmatch.fnmatchcase(field.name, each) for each in harmless):
            return field.name
    return ""
