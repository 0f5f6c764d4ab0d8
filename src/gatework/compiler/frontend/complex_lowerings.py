"""Complex ATen operators as functions of real tensors. Torch's gradient of `z` is that of its two parts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pair(NamedTuple):
    """The parts of a complex tensor or Python number."""

    real: Any
    imag: Any = None  # None for a real value, which halves the work of a product


def get_parts(z: Pair) -> tuple[Tensor, Tensor]:
    """Return the parts as tensors of the same shape."""
    if isinstance(z.imag, Tensor):
        return z.real, z.imag if z.imag.shape == z.real.shape else z.imag.expand_as(z.real)
    return z.real, torch.zeros_like(z.real) if z.imag is None else torch.full_like(z.real, z.imag)


def map_parts(function: Callable[[Any], Any], z: Pair) -> Pair:
    return Pair(function(z.real), None if z.imag is None else function(z.imag))


def _negate(z: Pair) -> Pair:
    return map_parts(lambda part: -part, z)


def _conjugate(z: Pair) -> Pair:
    return z if z.imag is None else Pair(z.real, -z.imag)


def _multiply(a: Pair, b: Pair, product: Callable[[Any, Any], Any] = lambda a, b: a * b) -> Pair:
    if a.imag is None:
        return map_parts(lambda part: product(a.real, part), b)
    if b.imag is None:
        return map_parts(lambda part: product(part, b.real), a)
    real = product(a.real, b.real) - product(a.imag, b.imag)
    return Pair(real, product(a.real, b.imag) + product(a.imag, b.real))


def _add(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    b = b if alpha is None else _multiply(b, alpha)
    imag = a.imag if b.imag is None else b.imag if a.imag is None else a.imag + b.imag
    return Pair(a.real + b.real, imag)


def _add_matmul(bias: Pair, a: Pair, b: Pair, alpha: Pair | None = None, beta: Pair | None = None) -> Pair:
    if beta is not None:
        raise NotImplementedError
    return _add(bias, _multiply(a, b, torch.matmul), alpha)


def _normalize(z: Pair) -> tuple[Pair, Tensor, Tensor]:
    """Return `z / scale`, its squared modulus and `scale`, which keeps that square in float32's range."""
    real, imag = get_parts(z)
    scale = torch.maximum(real.detach().abs(), imag.detach().abs()).clamp(1e-30, 1e30)
    real, imag = real / scale, imag / scale
    return Pair(real, imag), real * real + imag * imag, scale


def _divide(a: Pair, b: Pair) -> Pair:
    if b.imag is None:
        return map_parts(lambda part: part / b.real, a)
    if not isinstance(b.real, Tensor):
        reciprocal = 1 / complex(*b)
        return _multiply(a, Pair(reciprocal.real, reciprocal.imag))
    unit, square, scale = _normalize(b)
    return _divide(_multiply(a, _conjugate(unit)), Pair(square * scale))


def _compute_modulus(z: Pair) -> Tensor:
    _, square, scale = _normalize(z)
    is_zero = square == 0  # where torch's gradient is 0
    return (square.masked_fill(is_zero, 1).sqrt() * scale).masked_fill(is_zero, 0)


def _compute_sign(z: Pair) -> Pair:
    modulus = _compute_modulus(z)
    return _divide(z, Pair(modulus.masked_fill(modulus == 0, math.inf)))


def _compute_angle(z: Pair) -> Tensor:
    real, imag = get_parts(z)
    is_left, is_below = ((part + part.reciprocal()) < 0 for part in (real, imag))  # true for -0.0 too
    is_steep = imag.abs() > real.abs()
    smaller, larger = torch.where(is_steep, real, imag), torch.where(is_steep, imag, real)
    angle = (smaller / larger.masked_fill(larger == 0, math.inf)).atan()
    half_turn = torch.where(is_below, -math.pi, math.pi)
    return torch.where(is_steep, 0.5 * half_turn - angle, torch.where(is_left, angle + half_turn, angle))


def _rotate(modulus: Tensor, angle: Tensor) -> Pair:
    return Pair(modulus * angle.cos(), modulus * angle.sin())


def _convert_polar(modulus: Pair, angle: Pair) -> Pair:
    # Torch's gradient for the modulus has the sign of the modulus.
    constant = modulus.real.detach()
    return _rotate(constant + (modulus.real - constant) * constant.sign(), angle.real)


def _raise_to_power(z: Pair, exponent: Pair) -> Pair:
    if isinstance(exponent.real, Tensor) or exponent != Pair(2):
        raise NotImplementedError
    return _multiply(z, z)


def _select_values(mask: Pair, a: Pair, b: Pair) -> Pair:
    return Pair(*(torch.where(mask.real, *parts) for parts in zip(get_parts(a), get_parts(b))))


# Each tensor or number among the arguments is passed as a `Pair`.
COMPLEX_LOWERINGS: dict[str, Callable[..., Pair | Tensor]] = {
    "add": _add,
    "sub": lambda a, b, alpha=None: _add(a, _negate(b), alpha),
    "rsub": lambda a, b, alpha=None: _add(b, _negate(a), alpha),
    "neg": _negate,
    "_neg_view": lambda a: -a.real,  # the imaginary part of a lazy conjugate
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda z: _divide(Pair(1), z),
    "pow": _raise_to_power,
    "addcmul": lambda a, b, c, value=None: _add(a, _multiply(b, c), value),
    **dict.fromkeys(("mm", "mv", "bmm"), lambda a, b: _multiply(a, b, torch.matmul)),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _add_matmul),
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), _conjugate),
    "abs": _compute_modulus,
    "sgn": _compute_sign,
    "angle": _compute_angle,
    "exp": lambda z: _rotate(z.real.exp(), get_parts(z)[1]),
    "log": lambda z: Pair(_compute_modulus(z).log(), _compute_angle(z)),
    "polar": _convert_polar,
    "where": _select_values,
    # These copy, because the step may later modify a real argument in place.
    "complex": lambda a, b: Pair(*(part.clone() for part in torch.broadcast_tensors(a.real, b.real))),
    "_to_copy": lambda z, **_: map_parts(lambda part: part.to(torch.float32, copy=True), z),
    "view_as_complex": lambda a: Pair(*a.real.unbind(-1)),
    "view_as_real": lambda z: torch.stack(get_parts(z), -1),
}
