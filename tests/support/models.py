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
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
}


def tiny_model(family="llama", seed=0, **changes):
    # Weights well above the usual 0.02, so that a wrong position or mask moves the result far beyond rounding.
    common = {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.15}
    tokens = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model(family, **(common | tokens | _FAMILIES[family] | changes))
    torch.manual_seed(seed)
    # Older transformers gives Gemma 2 SDPA, which ignores its soft cap.
    attention = {"attn_implementation": "eager"} if family == "gemma2" else {}
    return AutoModelForCausalLM.from_config(config, **attention).eval()
