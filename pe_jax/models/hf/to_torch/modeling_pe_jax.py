# mypy: ignore-errors
"""A decoder whose positional encodings were written in JAX, with pe_jax. Their hooks are at the end, in torch.

It needs torch and transformers 5, and nothing else:

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

QUERIES_AT_ONCE = 512  # so that masks and biases take memory that is linear in the length
ENCODINGS = []  # the `Hooks` of each layer in `config.pattern`
ACTIVATIONS = {
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "geglu": functools.partial(functional.gelu, approximate="tanh"),
    "exact_gelu": functional.gelu,
    "squared_relu": lambda x: functional.relu(x).square(),
    "swiglu": functional.silu,
}


class PeJaxConfig(PretrainedConfig):
    """Every key of config.json becomes an attribute. `pattern` is the run of layers that repeats."""

    model_type = "pe_jax"


class Hooks:
    """An encoding. It has a method for each hook that it uses, which takes float32 and int32 tensors.

    `input` maps the embeddings. `value` and `prepare` read a layer's heads as [batch, tokens, heads, width], and
    all else has them as [batch, heads, tokens, width]. `prepare` gives side values for the queries and the keys, and
    a carry for the next call. `query` and `key` map vectors. `score` maps the logits, and `output` the results.
    """

    input = value = prepare = query = key = score = output = None
    parameters = input_parameters = carry = {}  # the shape of each, and for a carry also its dtype
    is_additive = False  # whether `score` only adds a bias, which SDPA can then take as its mask
    max_length = None
    overflows_float16 = False


@functools.cache
@torch.inference_mode(False)
def on(table, device):
    """A constant of the hooks, which is copied to each device once."""
    return table.to(device, copy=True)


def in_float32(hook, *arguments):
    """Calls a hook, in float32 whatever the model's dtype."""
    arguments = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    device_type = arguments[-1].device.type
    if not torch.is_autocast_enabled(device_type):
        return hook(*arguments)
    with torch.autocast(device_type, enabled=False):
        return hook(*arguments)


def add_parameters(module, shapes):
    for name, shape in shapes.items():
        module.register_parameter(f"encoding_{name}", nn.Parameter(torch.zeros(shape)))


def parameters_of(module, shapes):
    return {name: getattr(module, f"encoding_{name}").float() for name in shapes}


class Tokens(NamedTuple):
    """Where tokens stand, each as [batch, tokens] in int32."""

    positions: torch.Tensor  # which the encoding reads
    documents: torch.Tensor  # from 1, and 0 for padding
    counts: torch.Tensor  # of the real tokens in the row so far, by which causality and windows go

    def part(self, span):
        return Tokens(*(x[:, span] for x in self))

    def last(self):
        """Those of each row's last real token, as [batch, 1], or of one just before the row if it has none."""
        index = torch.where(self.documents > 0, self.counts, 0).argmax(1, keepdim=True)
        position, document, count = (x.gather(1, index) for x in self)
        return Tokens(torch.where(document > 0, position, -1), document.clamp(min=1), count * (document > 0))


def locate(is_real, position_ids, last):
    """The new tokens, which follow `last`. A document starts wherever a position is no greater than the one before."""
    steps = is_real.cumsum(1)
    positions = last.positions + steps if position_ids is None else position_ids.expand_as(is_real)
    index = torch.arange(1, is_real.shape[1] + 1, device=is_real.device)
    previous_real = functional.pad((index * is_real).cummax(1).values[:, :-1], (1, 0))
    previous = torch.cat([last.positions, positions], 1).gather(1, previous_real)
    documents = last.documents + (is_real & (positions <= previous)).cumsum(1)
    return Tokens((positions * is_real).int(), (documents * is_real).int(), (last.counts + steps).int())


class LayerCache(DynamicLayer):
    """A layer's keys and values, what else it knows of their tokens, and its encoding's carry.

    With a window it keeps only that many of each row's real tokens.
    """

    def __init__(self, window):
        super().__init__()
        self.window, self.record_past = window, False
        self.reset()

    def reset(self):
        self.keys = self.values = self.tokens = None
        self.side, self.carry, self.length, self.is_initialized = {}, {}, 0, False
        self.is_plain = True  # the model keeps this up to date in its first layer's cache

    def extend(self, keys, values, tokens, side):
        """Adds the new tokens, and returns all that those may attend to."""
        self.length += keys.shape[2]
        if self.is_initialized:
            keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
            tokens = Tokens(*(torch.cat(pair, 1) for pair in zip(self.tokens, tokens, strict=True)))
            side = {name: torch.cat([self.side[name], x], 2) for name, x in side.items()}
        self.keys, self.values, self.tokens, self.side, self.is_initialized = keys, values, tokens, side, True
        if not self.record_past:
            self._keep_the_window()
        return keys, values, tokens, side

    def get_seq_length(self):
        return self.length

    def activate_past_recording(self, **unused):
        self.record_past = True

    def crop(self, tokens_to_remove):
        if tokens_to_remove and self.is_initialized:
            has_forgotten = self.keys.shape[2] < self.length and not self.record_past
            if tokens_to_remove > 0 or self.carry or has_forgotten:
                raise ValueError(
                    "this cache cannot take tokens back, as it has a carry or has left its window"
                )
            kept = slice(tokens_to_remove)
            self._change(lambda x: x[:, :, kept], lambda x: x[:, kept])
            self.length += tokens_to_remove
        if self.is_initialized:
            self._keep_the_window()

    def batch_select_indices(self, indices):
        if self.is_initialized:
            indices = torch.as_tensor(indices, device=self.keys.device)
            self._change(lambda x: x[indices], lambda x: x[indices])
            self.carry = {name: x[indices] for name, x in self.carry.items()}

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats):
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

    def _keep_the_window(self):
        if self.window and self.keys.shape[2] > self.window:
            kept = (self.tokens.documents > 0).int().argsort(dim=1, stable=True)[:, -self.window :]
            self._change(lambda x: x.take_along_dim(kept[:, None, :, None], 2), lambda x: x.gather(1, kept))

    def _change(self, of_heads, of_tokens):
        self.keys, self.values = of_heads(self.keys), of_heads(self.values)
        self.side = {name: of_heads(x) for name, x in self.side.items()}
        self.tokens = Tokens(*map(of_tokens, self.tokens))


class Norm(nn.Module):
    def __init__(self, config, width):
        super().__init__()
        self.kind, self.epsilon = config.norm, config.norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if self.kind == "layer" and config.bias else None

    def forward(self, x):
        wide = x.float() - x.float().mean(-1, keepdim=True) if self.kind == "layer" else x.float()
        gain = 1 + self.weight.float() if self.kind == "offset_rms" else self.weight
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon) * gain
        return (wide if self.bias is None else wide + self.bias).to(x.dtype)


def capped(x, cap):
    return x if cap is None else cap * torch.tanh(x / cap)


def eager_attention(module, query, key, value, attention_mask, scaling, score=None, **unused):
    """As transformers' attention functions, with a `score` that maps the logits. The mask is added to those."""
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    logits = capped((query @ key.mT).float() * scaling, module.config.attention_soft_cap)
    logits = logits if score is None else score(logits)
    weights = (logits + attention_mask).softmax(-1).to(value.dtype)
    return (weights @ value).transpose(1, 2), weights


class Attention(nn.Module):
    is_causal = True

    def __init__(self, config, number):
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, number, config.head_dim
        self.hooks = ENCODINGS[number % len(ENCODINGS)]
        self.window = config.pattern[number % len(config.pattern)]["window"]
        self.scaling = config.attention_scale or self.head_dim**-0.5
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        width, kv_width = (
            config.num_attention_heads * self.head_dim,
            config.num_key_value_heads * self.head_dim,
        )
        self.q_proj = nn.Linear(config.hidden_size, width, config.bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, config.bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, config.bias)
        self.o_proj = nn.Linear(width, config.hidden_size, config.bias)
        self.q_norm = self.k_norm = None
        if config.qk_norm:
            self.q_norm = Norm(config, width if config.qk_norm == "whole" else self.head_dim)
            self.k_norm = Norm(config, kv_width if config.qk_norm == "whole" else self.head_dim)
        add_parameters(self, self.hooks.parameters)

    def forward(self, x, tokens, is_plain, cache):
        """`is_plain` says that each row is one document with no padding, in the cache too."""
        hooks, params = self.hooks, parameters_of(self, self.hooks.parameters)
        q = self.heads(self.q_proj(x), self.q_norm)
        k = self.heads(self.k_proj(x), self.k_norm)
        v = self.heads(self.v_proj(x))
        dtype = torch.float32 if hooks.overflows_float16 and q.dtype == torch.float16 else q.dtype

        side = kv_side = {}
        if hooks.prepare or hooks.value:
            number = torch.full((), self.layer_idx + 1, dtype=torch.int32, device=x.device)
            layer = x, q, k, v, tokens.positions, number, tokens.documents
            if hooks.prepare:
                side, kv_side = self.prepare(params, layer, is_plain, cache)
            if hooks.value:
                v = in_float32(hooks.value, params, *layer)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        if hooks.query:
            q = in_float32(hooks.query, params, q, tokens.positions)
        if hooks.key:
            k = in_float32(hooks.key, params, k, tokens.positions)
        q, k, v, kv_tokens = q.to(dtype), k.to(dtype), v.to(dtype), tokens
        if cache is not None:
            k, v, kv_tokens, kv_side = cache.extend(k, v, tokens, kv_side)

        out = self.attend(params, (q, tokens, side), (k, v, kv_tokens, kv_side), is_plain)
        if hooks.output:
            out = in_float32(hooks.output, params, out.transpose(1, 2), tokens.positions).transpose(1, 2)
        return self.o_proj(out.flatten(2).to(x.dtype))

    def heads(self, features, norm=None):
        if norm is not None:
            features = norm(features.unflatten(-1, (-1, len(norm.weight)))).flatten(-2)
        return features.unflatten(-1, (-1, self.head_dim))

    def prepare(self, params, layer, is_plain, cache):
        """The side values of the queries and of the keys. The carry stays in the cache."""
        x, *_, documents = layer
        carry = {} if cache is None else cache.carry
        carry = carry or {
            name: torch.zeros(len(x), *shape, dtype=dtype, device=x.device)
            for name, (shape, dtype) in self.hooks.carry.items()
        }
        side, kv_side, next_carry = in_float32(self.hooks.prepare, params, carry, *layer)

        # Padding must not move a carry on, so a row that has any is done again without it.
        padded_rows = (documents == 0).any(1).nonzero()[:, 0].tolist() if carry and not is_plain else []
        if padded_rows:
            side, kv_side, next_carry = (
                {name: x.clone() for name, x in tree.items()} for tree in (side, kv_side, next_carry)
            )
        for row in padded_rows:
            is_real, row_carry = documents[row] > 0, {name: x[row, None] for name, x in carry.items()}
            if is_real.any():
                real = [x[row, is_real][None] if x.ndim else x for x in layer]
                *row_sides, row_carry = in_float32(self.hooks.prepare, params, row_carry, *real)
                for whole, part in zip((side, kv_side), row_sides, strict=True):
                    for name in whole:
                        whole[name][row][:, is_real] = part[name][0]
            for name in carry:
                next_carry[name][row] = row_carry[name][0]
        if cache is not None:
            cache.carry = next_carry
        return side, kv_side

    def attend(self, params, rows, columns, is_plain):
        """The results, as [batch, tokens, heads, width]. The queries are the last of the keys."""
        (q, tokens, side), (k, v, kv_tokens, kv_side) = rows, columns
        hooks, count, total = self.hooks, q.shape[2], k.shape[2]
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        if (hooks.score and not hooks.is_additive) or self.config.attention_soft_cap:
            attention = eager_attention
        is_eager = attention is eager_attention
        if not is_eager and count > 1 and q.shape[3] > self.head_dim:
            v = functional.pad(v, (0, q.shape[3] - self.head_dim))  # SDPA's fused kernels take only one width
        is_only_causal = is_plain and count in (1, total) and total <= (self.window or total)
        if is_only_causal and not (is_eager or hooks.score):
            return attention(self, q, k, v, None, scaling=self.scaling)[0][..., : self.head_dim]

        results, before = [], total - count
        for start in range(0, count, QUERIES_AT_ONCE):
            queries = slice(start, start + QUERIES_AT_ONCE)
            first = max(before + start - self.window + 1, 0) if self.window and is_plain else 0
            keys = slice(first, before + queries.stop)
            asking, asked = tokens.part(queries), kv_tokens.part(keys)
            mask, options = self.mask(asking, asked, is_plain), {}
            if hooks.score:
                sides = (
                    {n: x[:, :, queries] for n, x in side.items()},
                    {n: x[:, :, keys] for n, x in kv_side.items()},
                )
                score = functools.partial(self.score, params, *sides, asking.positions, asked.positions)
                if is_eager:
                    options["score"] = score
                else:
                    mask = score(mask.expand(-1, q.shape[1], -1, -1)).contiguous()
            vectors = q[:, :, queries], k[:, :, keys], v[:, :, keys]
            results.append(attention(self, *vectors, mask.to(q.dtype), scaling=self.scaling, **options)[0])
        return torch.cat(results, 1)[..., : self.head_dim]

    def score(self, params, side, kv_side, positions, kv_positions, logits):
        return in_float32(self.hooks.score, logits, params, side, kv_side, positions, kv_positions)

    def mask(self, queries, keys, is_plain):
        """0 where a query sees a key and else -inf, as [batch, 1, queries, keys]. Padding sees itself."""
        (batch, count), total = queries.counts.shape, keys.counts.shape[1]
        if is_plain and total <= (self.window or total):
            hidden = torch.full((count, total), -math.inf, device=keys.counts.device)
            return hidden.triu_(total - count + 1).expand(batch, 1, -1, -1)
        distances = queries.counts[:, None, :, None] - keys.counts[:, None, None]
        is_visible = (distances >= 0) & (queries.documents[:, None, :, None] == keys.documents[:, None, None])
        return torch.where(
            is_visible & (distances < self.window) if self.window else is_visible, 0.0, -math.inf
        )


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.kind, width, hidden = config.mlp, config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(width, hidden, config.bias) if config.mlp.endswith("glu") else None
        self.up_proj = nn.Linear(width, hidden, config.bias)
        self.down_proj = nn.Linear(hidden, width, config.bias)

    def forward(self, x):
        activation = ACTIVATIONS[self.kind]
        if self.gate_proj is None:
            return self.down_proj(activation(self.up_proj(x)))
        return self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))


class Block(GradientCheckpointingLayer):
    """The two norms have Llama's names wherever `config.block` puts them. A sandwich has two more."""

    def __init__(self, config, number):
        super().__init__()
        self.layout, width = config.block, config.hidden_size
        self.input_layernorm, self.self_attn = Norm(config, width), Attention(config, number)
        self.post_attention_layernorm, self.mlp = Norm(config, width), MLP(config)
        self.attention_output_norm = Norm(config, width) if self.layout == "sandwich" else nn.Identity()
        self.mlp_output_norm = Norm(config, width) if self.layout == "sandwich" else nn.Identity()

    def forward(self, x, tokens, is_plain, cache=None):
        attention = functools.partial(self.self_attn, tokens=tokens, is_plain=is_plain, cache=cache)
        attention_norm, mlp_norm = self.input_layernorm, self.post_attention_layernorm
        if self.layout == "post_norm":
            x = attention_norm(x + attention(x))
            return mlp_norm(x + self.mlp(x))
        if self.layout == "output_norm":
            x = x + attention_norm(attention(x))
            return x + mlp_norm(self.mlp(x))
        if self.layout == "parallel":
            return x + attention(attention_norm(x)) + self.mlp(mlp_norm(x))
        x = x + self.attention_output_norm(attention(attention_norm(x)))
        return x + self.mlp_output_norm(self.mlp(mlp_norm(x)))


class Body(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_gain = width**0.5 if config.embedding == "scaled" else None
        self.embed_norm = Norm(config, width) if config.embedding == "normed" else nn.Identity()
        self.layers = nn.ModuleList(Block(config, number) for number in range(config.num_hidden_layers))
        self.norm = nn.Identity() if config.block == "post_norm" else Norm(config, width)
        add_parameters(self, ENCODINGS[0].input_parameters)

    def input(self, x, positions):
        """What the first layer reads, given the tokens' embeddings."""
        for hooks in ENCODINGS:
            if hooks.max_length and not 0 <= positions.min() <= positions.max() < hooks.max_length:
                raise ValueError(
                    f"this model's encoding has only the positions from 0 to {hooks.max_length - 1}"
                )
        x = x * self.embed_gain if self.embed_gain else x
        if (hooks := ENCODINGS[0]).input:
            x = in_float32(hooks.input, parameters_of(self, hooks.input_parameters), x, positions).to(x.dtype)
        return self.embed_norm(x)


class PeJaxForCausalLM(PreTrainedModel, GenerationMixin):
    """A row may have padding anywhere. It holds several documents if its `position_ids` start again."""

    config_class = PeJaxConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _no_split_modules = ("Block",)
    _keep_in_fp32_modules_strict = ("encoding_",)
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
        if self.training and self.is_gradient_checkpointing and torch.is_grad_enabled():
            cache = None  # a layer that runs twice would write to it twice
        elif cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache()
        caches = self._layer_caches(cache)
        tokens, is_plain = self._locate(x, attention_mask, position_ids, caches[0])

        x = self.model.input(x, tokens.positions)
        states = [x]
        for block, layer_cache in zip(self.model.layers, caches, strict=True):
            x = block(x, tokens, is_plain, cache=layer_cache)
            states += [x] if output_hidden_states else []
        states[-1] = x = self.model.norm(x)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = capped(self.lm_head(x[:, kept]), self.config.logit_soft_cap)
        loss = (
            None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **unused)
        )
        output = CausalLMOutputWithPast(loss, logits, cache, tuple(states) if output_hidden_states else None)
        return output.to_tuple() if return_dict is False else output

    def _locate(self, x, attention_mask, position_ids, cache):
        """The new tokens, and whether each row is so far one document that counts from 0, with no padding."""
        batch, count, _ = x.shape
        before = 0 if cache is None else cache.length
        indices = torch.arange(before, before + count, dtype=torch.int32, device=x.device).expand(batch, -1)
        ones = torch.ones_like(indices)
        is_real = ones.bool() if attention_mask is None else attention_mask[:, -count:] != 0
        is_plain = (cache is None or cache.is_plain) and (attention_mask is None or bool(is_real.all()))
        is_plain = is_plain and (position_ids is None or bool((position_ids == indices).all()))
        if cache is not None:
            cache.is_plain = is_plain
        if is_plain:
            return Tokens(indices, ones, indices + 1), True
        earlier = cache.tokens if before else Tokens(*[torch.zeros_like(ones)] * 3)
        return locate(is_real, position_ids, earlier.last()), False

    def _layer_caches(self, cache):
        """Each layer's part of the cache. An empty `DynamicCache` is first given layers of this model's kind."""
        if cache is None:
            return [None] * len(self.model.layers)
        if not (cache.layers and isinstance(cache.layers[0], LayerCache)):
            if type(cache) is not DynamicCache or cache.offloading or cache.get_seq_length():
                raise ValueError(
                    "this model takes only an empty DynamicCache, or one that it has filled itself"
                )
            cache.layers = [LayerCache(block.self_attn.window) for block in self.model.layers]
        return cache.layers

    def _prepare_cache_for_generation(self, generation_config, model_kwargs, *arguments, **options):
        """Assisted decoding asks the cache's layers to keep their past before it first calls the model."""
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *arguments, **options)
        cache = model_kwargs.get("cache")
        self._layer_caches(cache)
        if cache is not None and generation_config.is_assistant:
            cache.activate_past_recording()
