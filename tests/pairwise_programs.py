"""Programs that pair all rows of ``x`` with all rows of ``y``, as people write them."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.scipy.special import logsumexp


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def heads(x):
    return x.reshape(1, x.shape[0], 2, x.shape[1] // 2)


def stock_attention(x, y):
    return jax.nn.dot_product_attention(heads(x), heads(y), heads(jnp.sin(y)))


def attention_by_hand(x, y):
    """With a soft cap, a distance bias, a causal mask and dropout."""
    i, j = jnp.arange(x.shape[0])[:, None], jnp.arange(y.shape[0])
    bias, mask = -0.1 * jnp.abs(i - j), i >= j
    scores = 5 * jnp.tanh(x @ y.T / 5) + bias
    weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
    return (weights * jax.random.bernoulli(jax.random.key(0), 0.8, weights.shape)) @ y


def forces(x, _):
    d = x[None] - x[:, None]
    squared = (d**2).sum(-1) + jnp.eye(x.shape[0])
    return (d * squared[..., None] ** -1.5 * jnp.abs(x[None, :, :1])).sum(1)


def chamfer(x, y):
    d = distances(x, y)
    return d.min(0).mean() + d.min(1).mean()


def contrastive(x, _):
    logits, labels = x @ jnp.sin(x).T, jnp.arange(x.shape[0])
    one = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return one.mean() - jnp.diag(jax.nn.log_softmax(logits, 0)).mean()


def sinkhorn(x, y):
    kernel = jnp.exp(-distances(x, y) / 20)

    def step(_, v):
        return 1 / (kernel.T @ (1 / (kernel @ v)))

    return lax.fori_loop(0, 3, step, jnp.ones(y.shape[0]))


def log_sinkhorn(x, y):
    cost = distances(x, y) / 20

    @jax.checkpoint
    def step(g, _):
        f = -logsumexp(g - cost, 1)
        return -logsumexp(f[:, None] - cost, 0), f.sum()

    return lax.scan(step, jnp.zeros(y.shape[0]), length=3)


def gaussian_process(x, _):
    kernel = jnp.exp(-distances(x, x)) + 4 * jnp.eye(x.shape[0])
    return jax.scipy.sparse.linalg.cg(lambda v: kernel @ v, x[:, 0], tol=1e-7, maxiter=20)[0]


def transformer(x, _):
    @jax.checkpoint
    def layer(h, scale):
        return h + jax.nn.softmax(scale * h @ h.T) @ h, None

    return lax.scan(layer, x, jnp.array([0.1, 0.2]))[0]


def nearest(x, y):
    d = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T
    return lax.top_k(-d, 3), d.argmin(0), d.argmax(1)


PROGRAMS = {
    f.__name__: f
    for f in (
        stock_attention,
        attention_by_hand,
        forces,
        chamfer,
        contrastive,
        sinkhorn,
        log_sinkhorn,
        gaussian_process,
        transformer,
        nearest,
    )
}
