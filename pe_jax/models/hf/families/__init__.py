"""The public architectures that our transformer can be. Each file has one, and `base.py` says what it holds."""

from pe_jax import values
from pe_jax.errors import require
from pe_jax.models.hf.families.base import Family, Settings

# An export takes the first that computes the same as the model.
FAMILIES: dict[str, type[Family]] = values.classes(
    __name__,
    {
        "llama": "llama:Llama",
        "mistral": "mistral:Mistral",
        "qwen2": "qwen2:Qwen2",
        "qwen3": "qwen3:Qwen3",
        "smollm3": "smollm3:SmolLM3",
        "phi3": "phi3:Phi3",
        "arcee": "arcee:Arcee",
        "olmo2": "olmo2:OLMo2",
        "olmo3": "olmo3:OLMo3",
        "olmo_hybrid": "olmo_hybrid:OLMoHybrid",
        "lfm2": "lfm2:LFM2",
        "gemma2": "gemma2:Gemma2",
        "gemma3_text": "gemma3:Gemma3",
        "gpt_neox": "gpt_neox:GPTNeoX",
        "gpt2": "gpt2:GPT2",
        "bloom": "bloom:Bloom",
        "bert": "bert:Bert",
        "roberta": "roberta:Roberta",
        "modernbert": "modernbert:ModernBert",
        "vit": "vit:ViT",
        "pe_jax": "own:Own",
    },
)


def of(settings: Settings) -> type[Family]:
    """The family of a `config.json`."""
    kind, known = settings.get("model_type"), ", ".join(sorted(FAMILIES))
    require(kind in list(FAMILIES), f"the model_type {kind!r} is not supported; these are: {known}")
    return FAMILIES[str(kind)]
