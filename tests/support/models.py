"""Tiny random models of real families."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY_SIZE = 400

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
_FAMILIES = {
    "llama": _DECODER,
    "qwen3": _DECODER | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    "mistral": _DECODER | {"sliding_window": 5},
    "gemma2": _DECODER
    | {"sliding_window": 6, "attn_logit_softcapping": 0.7, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "granite": _DECODER | {"logits_scaling": 3.0, "attention_multiplier": 0.5, "embedding_multiplier": 2.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "cohere": _DECODER | {"logit_scale": 0.25},
    "phi": _DECODER,  # its head has a bias
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gpt_oss": _DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "mixtral": _DECODER | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "phimoe": _DECODER | {"sliding_window": 12, "num_local_experts": 2, "router_jitter_noise": 0.0},
    "llama4_text": _DECODER
    | {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0], "router_aux_loss_coef": 0.0},
}

_TWO_KINDS = _DECODER | {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _TWO_KINDS | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 8, "router_aux_loss_coef": 0.5}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_QWEN3_5 = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}}
HYBRIDS = {
    "qwen3_5_text": _DELTA | _QWEN3_5,
    "qwen3_5_moe_text": _DELTA | _QWEN3_5 | _SHARED_EXPERT,
    "qwen3_next": _DELTA | _SHARED_EXPERT,
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": _DECODER | _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "granitemoehybrid": _TWO_KINDS
    | _MAMBA2
    | {"num_local_experts": 4, "shared_intermediate_size": 16, "router_aux_loss_coef": 0.0},
    "nemotron_h": {name: it for name, it in _DECODER.items() if name != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "mlp"], "time_step_limit": (0.02, 0.3), "chunk_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2},
    "bamba": _DECODER | _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _DECODER | _MAMBA2 | {"mamba_d_ssm": 64},
    "zamba2": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "n_mamba_heads": 4}
    | {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 4, "chunk_size": 8},
    "olmo_hybrid": _DELTA,
    "kimi_linear": _TWO_KINDS
    | {"num_key_value_heads": 4, "mlp_layer_types": ["dense", "dense"], "linear_head_dim": 8, "linear_num_heads": 2}
    | {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "mamba2": {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16}
    | {"state_size": 4, "n_groups": 2, "chunk_size": 8},
    "jamba": _DECODER
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "num_experts": 4}
    | {"router_aux_loss_coef": 0.5},
    "recurrent_gemma": _DECODER | {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 20},
    "minimax": _TWO_KINDS | {"num_local_experts": 4, "block_size": 8, "router_aux_loss_coef": 0.5},
}
_FAMILIES |= HYBRIDS


def tiny_model(family="llama", seed=0, **changes):
    # Weights well above the usual 0.02, so that a wrong position or mask moves the result far beyond rounding.
    common = {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.15}
    tokens = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model(family, **(common | tokens | _FAMILIES[family] | changes))
    torch.manual_seed(seed)
    # Older transformers gives Gemma 2 SDPA, which ignores its soft cap.
    attention = {"attn_implementation": "eager"} if family == "gemma2" else {}
    return AutoModelForCausalLM.from_config(config, **attention).eval()
