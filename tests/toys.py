"""Small models whose answers are known, and a slow, plain way to score a sequence."""

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from scipy import special

from pe_jax.config import loading
from pe_jax.data.tokenizers import Bytes
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import weights
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.language import LanguageModel
from pe_jax.models.transformer import Transformer

VOCAB = Bytes.vocab_size
WIDEST = 64  # the longest input of `log_probabilities`


def model(*, spread=0.4, length=WIDEST, kind=LanguageModel, **options):
    """Random weights, large enough for every term to matter. With a spread of 0 all tokens are equally likely."""
    config = ModelConfig(
        **{"encoding": "rope", "layers": 1, "width": 24, "heads": 4, "kv_heads": 2} | options
    )
    structure, shapes = weights.split(jax.eval_shape(lambda: kind(config, VOCAB, length, jax.random.key(0))))
    rng = np.random.default_rng(0)
    return structure.merge(
        {n: jnp.asarray(spread * rng.standard_normal(x.shape, np.float32)) for n, x in shapes.items()}
    )


def encoder(**options):
    return model(**{"causal": False, "tie_embeddings": False, "mlp": "swiglu"} | options, kind=MaskedModel)


def task(*settings):
    return loading.load([str(setting) for setting in settings]).runs[0].make_task()


def subject(of=None, *, train_length=16, name="toy"):
    return LoadedModel(name, model() if of is None else of, Bytes(), train_length)


@jax.jit
def logits(of, tokens):
    return of.logits(of.body(tokens))


def log_probabilities(of, tokens):
    """Of every next token, after each token of one sequence, from one pass with no packing and no cache."""
    padded = np.pad(np.asarray(tokens, np.int32), (0, WIDEST - len(tokens)))
    return special.log_softmax(np.asarray(logits(of, padded[None]), np.float64)[0, : len(tokens)], axis=-1)


def losses(of, tokens):
    """Of each token but the first."""
    return -log_probabilities(of, tokens[:-1])[np.arange(len(tokens) - 1), np.asarray(tokens[1:], int)]


def document(text):
    return np.array([Bytes.separator, *text.encode()])


def greedy(of, prompt, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(log_probabilities(of, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


class _Copier(Transformer):
    def __call__(self, tokens, *, segment_ids):
        index = jnp.arange(tokens.shape[1])
        lag = index[:, None] - index[None]
        visible = (lag > 0) & (lag < (self.pattern[0].window or len(index)))
        same = (
            (tokens[:, :, None] == tokens[:, None])
            & (segment_ids[:, :, None] == segment_ids[:, None])
            & visible
        )
        run = matched = same
        for back in range(1, 20):
            run &= jnp.roll(same, (back, back), axis=(1, 2)) & (index >= back)
            matched = matched.astype(int) + run
        return jax.nn.one_hot(
            jnp.take_along_axis(tokens, matched.argmax(axis=-1) + 1, axis=1), self.config.width
        )


def copier(window=None):
    """A perfect retriever: it predicts what followed the longest earlier match of its input, within `window`."""
    of = model(spread=0, width=384, mlp_width=1, window=(window,))
    of.body.embed.embedding.set_value(30 * jnp.eye(384))
    object.__setattr__(of.body, "__class__", _Copier)
    return of


def images(folder, classes=("cat", "dog"), count=12):
    """A folder of class folders, of seeded noise that is brighter in each class than in the last."""
    rng = np.random.default_rng(list(folder.name.encode()))
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(80, size=(16, 24, 3), dtype=np.uint8) + 80 * label
            Image.fromarray(pixels).save(folder / name / f"{number:02}.png")
    return folder
