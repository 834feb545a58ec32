"""Which models Ollama imports from safetensors files. tests/real/test_ollama.py runs each that is listed here."""

from transformers import PreTrainedConfig

VERSION = "0.24"
CHECKED = {
    "LlamaForCausalLM": ("default", "linear", "llama3"),
    "Qwen2ForCausalLM": ("default",),
    "GemmaForCausalLM": ("default",),
    "Gemma2ForCausalLM": ("default",),
    "Gemma3ForCausalLM": ("default",),
    "Phi3ForCausalLM": ("longrope",),
    "CohereForCausalLM": ("default",),
    "Lfm2ForCausalLM": ("default",),
    "Olmo3ForCausalLM": ("default",),
}
"""The classes whose log-probs in Ollama are those of transformers, each with the kinds of rotary positions."""
FAILING = ("Qwen3ForCausalLM", "Qwen3_5ForCausalLM", "MistralForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel")


def doubt(architecture: str, config: PreTrainedConfig) -> str | None:
    """Name what Ollama has not been seen to import correctly, if anything."""
    if architecture not in CHECKED:
        return architecture
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {it.get("rope_type", "default") for it in ([rope] if "rope_type" in rope else rope.values())}
    other = sorted(kinds.difference(CHECKED[architecture]))
    return f"{architecture} with rope_type={other[0]!r}" if other else None
