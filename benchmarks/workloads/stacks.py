"""Stacks of fits, their gradients, and one design with many targets."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxlsq
from benchmarks import data as datasets
from benchmarks.peers import arrays as peers
from benchmarks.race import Contender, Field, jitted

# Targets that the per-target loop is timed on.
LOOPED = 2000
# jnp.linalg.lstsq is a serial loop of SVDs, timed on this share of the fits when they have more than WIDE columns.
SVD_SHARE, WIDE = 1 / 8, 8


def fits(*shape, sse=False, gpu=False, **traits):
    """Every contender returns params, and with `sse` the SSE too."""
    data = datasets.stack(*shape, **traits)
    some = data.first(int(data.fits * SVD_SHARE)) if data.X.shape[-1] > WIDE and data.fits >= 64 and not gpu else data
    others = {
        "JAX by hand": lambda: _jax_peer(data, peers.by_hand, sse),
        "JAX by hand, from NumPy": lambda: _jax_peer(data, peers.by_hand, sse, resident=False),
        "jnp.linalg.lstsq": lambda: _jax_peer(some, peers.jax_lstsq, sse, share=some.fits / data.fits),
    }
    others |= {name: functools.partial(_eager_peer, data, form) for name, form in _numpy_forms(data, sse).items()}
    if _own_rows(data):
        del others["jnp.linalg.lstsq"]
        if data.X.ndim == 2 and data.weights is None:
            others["per-target NumPy"] = functools.partial(_per_target, data)
    elif gpu:
        others |= {"PyTorch": lambda: _torch_peer(data, sse), "CuPy": lambda: _cupy_peer(data, sse)}
    return Field(_ours(data, sse), others, data.inputs)


def repairs(*shape):
    """Fits that all need repair, and for jaxlsq also a batch in which 1% do and a clean one."""

    @functools.cache
    def variant(collinear):
        return _ours(datasets.stack(*shape, collinear=collinear), sse=False)

    hard = fits(*shape, collinear=1.0)
    ours = {}
    for route in ("jit", "NumPy input"):
        ours[f"{route}, all hard"] = hard.ours[route]
        ours[f"{route}, 1% hard"] = lambda route=route: variant(0.01)[route]()
        ours[f"{route}, clean"] = lambda route=route: variant(0.0)[route]()
    return hard._replace(ours=ours)


def single(rows, p):
    """One small eager call, whose cost is all overhead."""
    data = datasets.stack(1, rows, p, np.float64)

    def statsmodels():
        from statsmodels.api import OLS

        return Contender(lambda: OLS(data.y, peers.design(np, data.X)).fit().params, data.params_digits)

    others = {"statsmodels": statsmodels, "JAX by hand": lambda: _jax_peer(data, peers.by_hand, False, resident=False)}
    return Field(_ours(data, sse=False), others, data.inputs)


def gradients(*shape, **traits):
    """The value and the gradient in X and y of ½‖coef‖²."""
    data = datasets.stack(*shape, **traits)
    coefs = gradient_contenders(data)
    contenders = {name: functools.partial(gradient_of, coef, data) for name, coef in coefs.items()}
    return Field({"grad": contenders.pop("grad")}, contenders, data.inputs)


def gradient_contenders(data):
    by_hand = _over_stack(data, peers.by_hand, sse=False)
    coef_axis = data.X.ndim - 2
    return {
        "grad": lambda X, y, weights: jaxlsq.fit(X, y, weights=weights, **_options(data)).coef,
        "JAX by hand": lambda *arrays: jax.lax.slice_in_dim(by_hand(*arrays)[0], 1, None, axis=coef_axis),
    }


def value_and_gradient(coef):
    return jax.value_and_grad(lambda *arrays: (coef(*arrays) ** 2).sum() / 2, (0, 1))


def gradient_of(coef, data, *more, share=1.0):
    return jitted(value_and_gradient(coef), *data.arrays, *more, digits=data.gradient_digits, share=share)


def _options(data):
    return data.options | {"multi_target": data.y.ndim == data.X.ndim}


def _ours(data, sse):
    def whole(X, y, weights):
        return jaxlsq.fit(X, y, weights=weights, **_options(data))

    def as_peers(*arrays):
        fit = whole(*arrays)
        return fit.params, fit.sse if sse else None

    def digits(result):
        return data.params_digits(result[0])

    def filtered(**options):
        """Every row still counts, so the answer and the peers' work are those of the plain fit."""
        return Contender(lambda: (jaxlsq.fit(data.X, data.y, **options).params,), digits)

    return {
        "NumPy input, weights": lambda: filtered(weights=np.full(data.y.shape, 3, data.y.dtype)),
        "NumPy input, drop": lambda: filtered(missing="drop"),
        "jit": lambda: jitted(as_peers, *data.arrays, digits=digits),
        "jit, whole Fit": lambda: jitted(whole, *data.arrays, digits=lambda fit: data.params_digits(fit.params)),
        "jit(vmap)": lambda: jitted(jax.vmap(as_peers), *data.arrays, digits=digits),
        "NumPy input": lambda: Contender(lambda: as_peers(*data.arrays), digits),
    }


def _own_rows(data):
    """Whether each target misses rows of its own, so that they cannot share a factorisation."""
    return data.missing and data.y.ndim == data.X.ndim


def _peer_digits(data, to_numpy=np.asarray):
    """Peers put the targets last."""
    return lambda result: data.params_digits(to_numpy(result[0]).reshape(data.fits, -1, data.targets).mT)


def _over_stack(data, form, sse):
    if _own_rows(data):
        return functools.partial(peers.masked_gram, jnp)
    one = peers.dropping(jnp, data, functools.partial(form, sse=sse))
    return jax.vmap(one) if data.X.ndim == 3 else one


def _jax_peer(data, form, sse, **options):
    return jitted(_over_stack(data, form, sse), *data.arrays, digits=_peer_digits(data), **options)


def _numpy_forms(data, sse):
    if _own_rows(data):
        return {"NumPy, masked Gram": functools.partial(peers.masked_gram, np)}
    forms = {"NumPy, design": functools.partial(peers.batched, np), "NumPy, blocks": peers.numpy_blocks}
    if data.y.ndim == data.X.ndim:
        forms["NumPy, QR"] = peers.numpy_qr
    return {name: peers.dropping(np, data, functools.partial(form, sse=sse)) for name, form in forms.items()}


def _eager_peer(data, form):
    return Contender(lambda: form(*data.arrays), _peer_digits(data))


def _per_target(data):
    some = dataclasses.replace(data, y=data.y[:, :LOOPED])
    return Contender(lambda: peers.numpy_per_target(some.X, some.y), _peer_digits(some), some.targets / data.targets)


def _torch_peer(data, sse):
    import torch

    if not torch.cuda.is_available():
        return _device_peer(data, sse, torch, torch.as_tensor, np.asarray, lambda: None)
    to_device = functools.partial(torch.as_tensor, device="cuda")
    return _device_peer(data, sse, torch, to_device, lambda array: array.cpu().numpy(), torch.cuda.synchronize)


def _cupy_peer(data, sse):
    import cupy

    return _device_peer(data, sse, cupy, cupy.asarray, cupy.asnumpy, cupy.cuda.Device().synchronize)


def _device_peer(data, sse, xp, to_device, to_numpy, synchronize):
    form = peers.dropping(xp, data, functools.partial(peers.batched, xp, sse=sse))
    resident = jax.tree.map(to_device, data.arrays)

    def call():
        result = form(*resident)
        synchronize()
        return result

    return Contender(call, _peer_digits(data, to_numpy), resident=True)
