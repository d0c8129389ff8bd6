"""The published formulas, transcribed slowly in float64. Nothing here comes from the library."""

import math
from fractions import Fraction

import numpy as np


def softplus(x):
    return np.logaddexp(0, x)


def rotate(x, position, base=10_000.0, layout="half", fraction=1.0):
    """RoPE on one vector."""
    out, r = np.array(x, np.float64), int(len(x) * fraction)
    for i in range(r // 2):
        a, b = (i, i + r // 2) if layout == "half" else (2 * i, 2 * i + 1)
        turned = complex(x[a], x[b]) * np.exp(1j * float(position) * base ** (-2 * i / r))
        out[a], out[b] = turned.real, turned.imag
    return out


def alibi_slopes(heads):
    power = 2 ** math.floor(math.log2(heads))
    return [2 ** (-8 * h / power) for h in range(1, power + 1)] + [
        2 ** (-4 * k / power) for k in range(1, 2 * (heads - power), 2)
    ]


def t5_bucket(key_minus_query, causal, buckets=32, max_distance=128):
    offset, n = 0, max(-key_minus_query, 0)
    if not causal:
        buckets //= 2
        offset, n = buckets * (key_minus_query > 0), abs(key_minus_query)
    exact = buckets // 2
    if n < exact:
        return offset + n
    steps = Fraction(
        math.log(n / exact) / math.log(max_distance / exact) * (buckets - exact)
    ).limit_denominator(10**6)
    return offset + min(buckets - 1, exact + math.floor(steps))


def logit(encoding, p, q, k, t, s, *, head, heads, causal, gates, tag, state=None):
    """One logit, for a query at position t and a key at s with the vector `tag`. `gates` are the inputs in (s, t]."""
    d, lag, name = len(q), t - s, type(encoding).__name__
    dot = q @ k / math.sqrt(d)
    if name in ("NoPE", "Sinusoidal", "Learned", "PeNorm"):
        return dot
    if name == "RoPE":
        options = encoding.base, encoding.layout, encoding.fraction
        return rotate(q, t, *options) @ rotate(k, s, *options) / math.sqrt(d)
    if name == "HoPE":
        pairs = np.tile(encoding.base ** (-np.arange(0, d, 2) / d), 2)
        turned = rotate(q, t, encoding.base) * rotate(k, s, encoding.base)
        return np.where(2 * math.pi / pairs > (encoding.length or 1024), q * k, turned).sum() / math.sqrt(d)
    if name == "LagProfile":
        return dot + (state @ p["weight"][:, head] @ p["profiles"][:, lag] if lag < encoding.extent else 0)
    if name == "PoPE":
        size = {"softplus": softplus, "relu": lambda x: np.maximum(x, 0), "identity": np.array}[
            encoding.magnitude
        ]
        phase = np.clip(p["phase"][head], -2 * math.pi, 0) if encoding.phase else 0
        angles = (s - t) * encoding.base ** (-np.arange(d) / d) + phase
        return (size(q) * size(k) * np.cos(angles)).sum() / math.sqrt(d)
    if name == "ALiBi":
        return dot - alibi_slopes(heads)[head] * abs(lag)
    if name == "T5Bias":
        return dot + p["table"][t5_bucket(s - t, causal, encoding.num_buckets, encoding.max_distance), head]
    if name == "KERPLE":
        a, power = max(p["a"][head], 0.01), max(p["p"][head], 0.01)
        return dot - (
            power * math.log(1 + a * abs(lag)) if encoding.form == "log" else a * abs(lag) ** min(power, 2)
        )
    if name == "FoX":
        return dot + sum(-softplus(-(x @ p["weight"][:, head] + p["bias"][head])) for x in gates)
    if name == "XPos":
        z = np.repeat((2 * np.arange(d // 2) + 0.4 * d) / (1.4 * d), 2)
        turned = rotate(q, t, encoding.base, "interleaved") * rotate(k, s, encoding.base, "interleaved")
        return (turned * z ** (lag / encoding.scale_base)).sum() / math.sqrt(d)
    if name == "FIRE":
        reach = max(t, abs(encoding.threshold * p["multiplier"]))
        relative = math.log(1 + abs(p["c"] * lag)) / (math.log(1 + abs(p["c"] * reach)) + 1e-6)
        return dot + np.maximum(relative * p["w_in"] + p["b_in"], 0) @ p["w_out"][head]
    if name == "Shaw":
        return (
            q
            @ (k + p["table"][np.clip(s - t, -encoding.left, encoding.right) + encoding.left])
            / math.sqrt(d)
        )
    if name == "TransformerXL":
        angles = lag * encoding.base ** (-np.arange(half := p["projection"].shape[2] // 2) / half)
        relative = p["projection"][head] @ np.concatenate([np.sin(angles), np.cos(angles)])
        return ((q + p["content_bias"][head]) @ k + (q + p["position_bias"][head]) @ relative) / math.sqrt(d)
    if name == "SiPE":
        call = {"head": head, "heads": heads, "causal": causal, "gates": gates, "tag": None}
        whole, inner = logit(encoding.of, p["0"], q, k, t, s, **call), p["0"]
        if encoding.site == "input":
            return whole
        if encoding.site == "key_value":
            return whole + q @ (tag @ p["to_key"][:, head]) / math.sqrt(d)
        u, v = (inner[key][head] if key in inner else 0 for key in ("content_bias", "position_bias"))
        c, content = (q + v) @ (tag @ p["to_key"][:, head]) / math.sqrt(d), (q + u) @ k / math.sqrt(d)
        return (
            whole + c / math.sqrt(d) if encoding.site == "additive" else content + (1 + c) * (whole - content)
        )
    if name == "ConstantScale":
        return dot * encoding.factor
    if name == "SwanScale":
        return dot * math.log(encoding.base + t, encoding.base)
    if name == "Llama4Scale":
        return dot * (1 + encoding.factor * math.log(1 + math.floor((t + 1) / encoding.original_length)))
    if name == "DroPEScale":
        return dot * max(1, 1 + encoding.factor * math.log(encoding.length / encoding.original_length))
    if name == "Temperature":
        return dot * max(p["temperature"][head], encoding.minimum)
    raise NotImplementedError(f"add the formula of {name} to the oracle")


def in_float64(params):
    return {n: in_float64(x) if isinstance(x, dict) else np.asarray(x, np.float64) for n, x in params.items()}


def tag_vectors(params, codes):
    """SiPE's t for each code: 0 has none, and the others count through the non-terminals of each terminal."""
    pairs = [a + b for a in params["terminal"] for b in params["non_terminal"]]
    return np.array([0 * pairs[0], *pairs], np.float64)[codes]


def attention(encoding, params, x, q, k, v, positions, *, causal, window=None, segments=None, tags=None):
    """Self-attention over one sequence: q is [T, H, D], and `tags` has each token's vector."""
    x, q, k, v = (np.asarray(a, np.float64) for a in (x, q, k, v))
    params, tags = in_float64(params), np.zeros(x.shape) if tags is None else tags
    (length, heads, _), out = q.shape, np.zeros((*q.shape[:2], v.shape[-1]))
    for i, head in np.ndindex(length, heads):
        shared = head // (heads // k.shape[1])
        seen = [
            j
            for j in range(length)
            if (j <= i or not causal)
            and (window is None or abs(i - j) < window)
            and (segments is None or segments[i] == segments[j] != 0)
        ]
        call = {"head": head, "heads": heads, "causal": causal}
        logits = np.array(
            [
                logit(
                    encoding,
                    params,
                    q[i, head],
                    k[j, shared],
                    int(positions[i]),
                    int(positions[j]),
                    **call,
                    gates=x[j + 1 : i + 1],
                    tag=tags[j],
                    state=x[i],
                )
                for j in seen
            ]
        )
        if seen:
            weights = np.exp(logits - logits.max())
            values = v[seen, shared]
            if "to_value" in params:
                group = [h for h in range(heads) if h // (heads // k.shape[1]) == shared]
                values = values + tags[seen] @ params["to_value"][:, group].mean(axis=1)
            out[i, head] = weights @ values / weights.sum()
    return out
