# mypy: ignore-errors
"""A Llama-like decoder whose layers each have PoPE, RoPE, ALiBi or no encoding, and perhaps a window.

`pe-jax export` copies this file beside the weights. It needs torch and transformers 5, and nothing else:

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
"""

import math

import torch
from torch import nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

QUERIES_AT_ONCE = 512  # so that masks and biases take memory that is linear in the length
MAGNITUDES = {"softplus": functional.softplus, "relu": functional.relu, "identity": lambda x: x}


class PeJaxConfig(PretrainedConfig):
    """Every key of config.json becomes an attribute. `pattern` is the run of layers that repeats."""

    model_type = "pe_jax"


class Norm(nn.Module):
    def __init__(self, config, width):
        super().__init__()
        self.is_centred, self.epsilon = config.norm == "layer", config.norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if self.is_centred and config.bias else None

    def forward(self, x):
        wide = x.float() - x.float().mean(-1, keepdim=True) if self.is_centred else x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon) * self.weight
        return (wide if self.bias is None else wide + self.bias).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config, number):
        super().__init__()
        self.number, self.layer = number, config.pattern[number % len(config.pattern)]
        self.head_dim, heads, kv_heads = (
            config.head_dim,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(config.hidden_size, count * self.head_dim, config.bias)
            for count in (heads, kv_heads, kv_heads)
        )
        self.o_proj = nn.Linear(heads * self.head_dim, config.hidden_size, config.bias)
        self.q_norm, self.k_norm = (
            Norm(config, self.head_dim) if config.qk_norm else nn.Identity() for _ in "qk"
        )
        self.phase = nn.Parameter(torch.zeros(heads, self.head_dim)) if self.layer.get("phase") else None

    def forward(self, x, positions, documents, cache):
        """`positions` and `documents` are [batch, keys]: those of the cached tokens, and then those of `x`."""
        q, k, v = (
            linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        total, before = positions.shape[1], positions.shape[1] - x.shape[1]
        q = self.encode(self.q_norm(q), positions[:, before:], self.phase)
        k = self.encode(self.k_norm(k), positions[:, before:])
        if cache is not None:
            k, v = cache.update(k, v, self.number)
        outputs = []
        for start in range(before, total, QUERIES_AT_ONCE):
            rows = slice(start, stop := min(start + QUERIES_AT_ONCE, total))
            outputs.append(
                functional.scaled_dot_product_attention(
                    q[:, :, start - before : stop - before],
                    k[:, :, :stop],
                    v[:, :, :stop],
                    self.bias(positions[:, :stop], documents[:, :stop], rows).to(q.dtype),
                    scale=self.head_dim**-0.5,
                    enable_gqa=True,
                )
            )
        return self.o_proj(torch.cat(outputs, 2).transpose(1, 2).flatten(2))

    def encode(self, x, positions, phase=None):
        """Queries or keys, [batch, heads, tokens, width], at their positions. PoPE doubles the width."""
        if "frequencies" not in self.layer:
            return x
        frequencies = torch.tensor(self.layer["frequencies"], dtype=torch.float64, device=x.device)
        angles = (positions[:, None, :, None] * frequencies % math.tau).float()
        if self.layer["type"] == "pope":
            if phase is not None:
                angles = angles - phase.float().clamp(-math.tau, 0)[:, None]
            magnitude = MAGNITUDES[self.layer["magnitude"]](x.float())
            return torch.cat([magnitude * angles.cos(), magnitude * angles.sin()], -1).to(x.dtype)
        pairs, amplitude = len(frequencies), self.layer["amplitude"]
        first, second, rest = x.float().split([pairs, pairs, self.head_dim - 2 * pairs], -1)
        cos, sin = amplitude * angles.cos(), amplitude * angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

    def bias(self, positions, documents, rows):
        """What is added to the logits of the queries at `rows`. Each sees itself, so that no row is empty."""
        index = torch.arange(positions.shape[1], device=positions.device)
        lags = (positions[:, rows, None] - positions[:, None])[:, None]
        is_seen = (index[rows, None] >= index) & (documents[:, rows, None] == documents[:, None])[:, None]
        if self.layer["window"]:
            is_seen = is_seen & (lags < self.layer["window"])
        slopes = torch.tensor(self.layer.get("slopes", [0.0]), dtype=torch.float32, device=lags.device)
        return torch.where(
            is_seen | (index[rows, None] == index), -slopes[:, None, None] * lags.abs(), -math.inf
        )


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        sizes = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(*sizes, config.bias) if config.mlp == "swiglu" else None
        self.up_proj, self.down_proj = nn.Linear(*sizes, config.bias), nn.Linear(*sizes[::-1], config.bias)

    def forward(self, x):
        if self.gate_proj is None:
            return self.down_proj(functional.gelu(self.up_proj(x), approximate="tanh"))
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config, number):
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(config, config.hidden_size), Attention(config, number)
        self.post_attention_layernorm, self.mlp = Norm(config, config.hidden_size), MLP(config)

    def forward(self, x, positions, documents, cache):
        x = x + self.self_attn(self.input_layernorm(x), positions, documents, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Body(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, number) for number in range(config.num_hidden_layers))
        self.norm = Norm(config, config.hidden_size)


def positions_and_documents(is_real, position_ids, before):
    """For the `before` cached tokens and the new ones. Documents are numbered from 1, and padding has 0.

    A document starts wherever a position is no greater than that of the last real token.
    """
    counted = is_real.cumsum(1) - 1
    if position_ids is None:
        return counted, is_real.long()

    # The cached tokens lead up to the first new one. Those that then fall below 0 are of earlier documents.
    given = position_ids.expand(len(is_real), -1)
    first_real = is_real[:, before:].long().argmax(1, keepdim=True)
    cached = counted[:, :before] + (given - counted[:, before:]).gather(1, first_real)
    positions = torch.cat([cached, given], 1)
    is_real = torch.cat([is_real[:, :before] & (cached >= 0), is_real[:, before:]], 1)

    index = torch.arange(is_real.shape[1], device=is_real.device)
    last_real = torch.where(is_real, index, 0).cummax(1).values
    previous = positions.gather(1, functional.pad(last_real[:, :-1], (1, 0)))
    starts = is_real & (positions <= previous)
    return positions, (1 + starts.cumsum(1)) * is_real


class PeJaxForCausalLM(PreTrainedModel, GenerationMixin):
    """A row may be padded on either side. It holds several documents if its `position_ids` start again."""

    config_class = PeJaxConfig
    base_model_prefix = "model"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _no_split_modules = ["Block"]
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = Body(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.model.embed_tokens

    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        cache=None,
        inputs_embeds=None,
        labels=None,
        use_cache=None,
        logits_to_keep=0,
        output_hidden_states=False,
        output_attentions=False,
        past_key_values=None,  # the older name of `cache`
        return_dict=True,
        **unused,
    ):
        if output_attentions or (attention_mask is not None and attention_mask.ndim != 2):
            raise ValueError(
                "this model gives no attention weights, and takes only a mask of [batch, tokens]"
            )
        has_numbered_mask = attention_mask is not None and (attention_mask > 1).any()
        has_boundaries = any(unused.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx"))
        if position_ids is None and (has_numbered_mask or has_boundaries):
            raise ValueError("this model tells packed documents apart only by position_ids that start again")
        x = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache()
        before = 0 if cache is None else cache.get_seq_length()
        if attention_mask is None:
            attention_mask = torch.ones(len(x), before + x.shape[1], dtype=torch.long, device=x.device)
        positions, documents = positions_and_documents(attention_mask.bool(), position_ids, before)

        states = [x]
        for block in self.model.layers:
            x = block(x, positions, documents, cache)
            states += [x] if output_hidden_states else []
        states[-1] = x = self.model.norm(x)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(x[:, kept])
        loss = (
            None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **unused)
        )
        output = CausalLMOutputWithPast(loss, logits, cache, tuple(states) if output_hidden_states else None)
        return output.to_tuple() if return_dict is False else output
