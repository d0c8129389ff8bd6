"""Values that carry relative position, by the `value` and `output` hooks.

pe-jax check --encoding examples/encodings/value_rotation.py:ValueRotation
pe-jax train model.encoding=rope+examples/encodings/value_rotation.py:ValueRotation
"""

import dataclasses

import pe_jax as pe


@dataclasses.dataclass(frozen=True)
class ValueRotation(pe.Encoding):
    """Rotates each value by its position, and rotates each result back by the position of its query.

    A query thus receives every value rotated by the distance between the two. The logits do not change, so this
    composes with RoPE, and any kernel that serves RoPE serves both.
    """

    base: float = 10_000.0

    def value(self, params, layer):
        return pe.rope(layer.v, layer.positions, base=self.base)

    def output(self, params, out, positions, context):
        one_head = out[:, None]  # pe.rope takes [tokens, heads, width]
        return pe.rope(one_head, -positions, base=self.base)[:, 0]
