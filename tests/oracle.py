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


def logit(encoding, p, q, k, t, s, *, head, heads, causal, gates):
    """One logit, for a query at position t and a key at s. `gates` are the inputs of the tokens in (s, t]."""
    d, lag, name = len(q), t - s, type(encoding).__name__
    dot = q @ k / math.sqrt(d)
    if name in ("NoPE", "Sinusoidal", "Learned", "PeNorm"):
        return dot
    if name == "RoPE":
        options = encoding.base, encoding.layout, encoding.fraction
        return rotate(q, t, *options) @ rotate(k, s, *options) / math.sqrt(d)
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
    if name == "ConstantScale":
        return dot * encoding.factor
    if name == "SwanScale":
        return dot * math.log(encoding.base + t, encoding.base)
    if name == "Llama4Scale":
        return dot * (1 + encoding.factor * math.log(1 + math.floor((t + 1) / encoding.original_length)))
    if name == "Temperature":
        return dot * max(p["temperature"][head], encoding.minimum)
    raise NotImplementedError(f"add the formula of {name} to the oracle")


def attention(encoding, params, x, q, k, v, positions, *, causal, window=None, segments=None):
    """Self-attention over one sequence: q is [T, H, D]."""
    x, q, k, v = (np.asarray(a, np.float64) for a in (x, q, k, v))
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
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
                )
                for j in seen
            ]
        )
        if seen:
            weights = np.exp(logits - logits.max())
            out[i, head] = weights @ v[seen, shared] / weights.sum()
    return out
