"""The elementwise operations on SIMD vectors, accurate to a few units in the last place.

The polynomials are minimax fits on the stated ranges. Every function propagates NaN.
"""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from gatework.backends.llvm.ir_builder import Int, Variable, Vec

_LN2_HIGH = 0.693359375  # has few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDING_BIAS = (
    1.5 * 2**23 + 127
)  # adding it leaves the nearest integer in the low bits, as a biased exponent

# (e^r - 1 - r) / r^2, for |r| < ln 2 / 2
_EXPM1 = (0.499999982, 0.166665437, 0.0416671996, 0.00836651395, 0.00138825226)
# r / tanh(r) in r^2, for |r| < ln 2 / 4
_COTH = (1.0, 0.33333277, -0.0221448)
# erf(x) / x in x^2, for |x| < 1
_ERF = (1.12837917, -0.37612627, 0.112836, -0.026854445, 0.0051895355, -0.00080208423, 7.8891228e-05)
# log erfc(x + 1), for x from 0 to 3
_LOG_ERFC = (-1.8496055, -2.6389675, -0.8431071, -0.04156348, 0.01004645, -0.00201197, 0.00028953, -2.169e-05)
# (sin(r) / r - 1) / r^2 in r^2, for |r| < pi / 2
_SIN = (-0.166666667, 0.00833333277, -0.000198410868, 2.75364776e-06, -2.40804752e-08)
# (atan(r) / r - 1) / r^2 in r^2, for |r| < 1
_ATAN = (
    *(-0.33333332, 0.19999766, -0.142791109, 0.110379942, -0.0867317051),
    *(0.0628436023, -0.0362701668, 0.01375028, -0.0024470302),
)
_PI_HIGH = 3.141592502593994  # 24 bits, so that its product with a count of half periods is exact
_PI_LOW = 1.5099579909783765e-07
# 1 / (2 pi) as a sum of 28-bit terms, whose products with a float32 are exact in float64.
_INVERSE_TAU_TERMS = [
    digits * 2.0 ** (-28 * (index + 1))
    for index, digits in enumerate(
        (0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107)
    )
]


def _evaluate_polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = Vec(x.code, x.value.type(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        total = _call_intrinsic("fmuladd", total, x, Vec(x.code, x.value.type(coefficient)))
    return total


def _call_intrinsic(name: str, x: Vec, *others: Vec) -> Vec:
    """Like `Vec.apply`, but for float64 vectors too."""
    name = f"llvm.{name}.v{x.vector_width}{x.value.type.element.intrinsic_name}"
    return Vec(x.code, x.code.intrinsic(name, x.value.type, x.value, *(other.value for other in others)))


def _to_float64(x: Vec) -> Vec:
    return Vec(x.code, x.code.builder.fpext(x.value, ir.VectorType(ir.DoubleType(), x.vector_width)))


def _to_float32(x: Vec) -> Vec:
    return Vec(x.code, x.code.builder.fptrunc(x.value, ir.VectorType(ir.FloatType(), x.vector_width)))


def _round_float64(x: Vec) -> Vec:
    return _call_intrinsic("rint", x)


def _is_any_set(mask: Int) -> Int:
    return Int(
        mask.code, mask.code.builder.bitcast(mask.value, ir.IntType(mask.value.type.count))
    ).not_equals(0)


def _clamp_range(x: Vec, low: float, high: float) -> Vec:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _reduce_exp_argument(x: Vec, factor: float = 1.0, exact: bool = True) -> tuple[Vec, Vec]:
    """Return `(s, r)` with `e^(factor * x) = s * e^(factor * r)`. `factor` is a signed power of two.

    s is a power of two, which is 0 for exponents below -88 and inf above 88.4.
    """
    rounded = x.fma(factor / math.log(2), _ROUNDING_BIAS)
    n = rounded - _ROUNDING_BIAS
    for term in (_LN2_HIGH, _LN2_LOW) if exact else (math.log(2),):
        x = n.fma(-term / factor, x)
    return (rounded.bits() << 23).as_floats(), x


def _emit_reduced_expm1(scale: Vec, r: Vec) -> Vec:
    return scale.fma((r * r).fma(_evaluate_polynomial(r, _EXPM1), r), scale - 1)


def emit_exp(x: Vec) -> Vec:
    x = _clamp_range(x, -88, 89)
    is_large = x > 80  # the scale alone would overflow before the result does
    scale, r = _reduce_exp_argument(is_large.select(x - 1, x))
    return (_emit_reduced_expm1(r.like(1), r) + 1) * scale * is_large.select(x.like(math.e), 1)


def emit_expm1(x: Vec) -> Vec:
    small = _emit_reduced_expm1(*_reduce_exp_argument(_clamp_range(x, -20, 80)))
    return (x > 80).select(emit_exp(x), small.apply("copysign", x))


def emit_sigmoid(x: Vec) -> Vec:
    """With `q = r / tanh(r / 2)`, `e^-r = (q - r) / (q + r)`, which shares the sigmoid's division."""
    scale, r = _reduce_exp_argument(_clamp_range(x, -88.9, 20), -1.0)
    q = _evaluate_polynomial(r * r, [2 * c / 4**power for power, c in enumerate(_COTH)])
    return (q + r) / scale.fma(q - r, q + r)


def emit_tanh(x: Vec) -> Vec:
    """The addition formula, for `tanh(x - r) = (scale - 1) / (scale + 1)` and `tanh(r) = r / q`."""
    scale, r = _reduce_exp_argument(_clamp_range(x, -10, 10), 2.0, exact=False)
    q, total, difference = _evaluate_polynomial(r * r, _COTH), 1 + scale, 1 - scale
    numerator = (-difference).fma(q, total * r)  # in this form, -0.0 keeps its sign
    return numerator / total.fma(q, -(difference * r))


def _split_exponent(x: Vec) -> tuple[Vec, Vec]:
    """Return `(m, e)` with `x = m * 2^e` and m between sqrt(1/2) and sqrt(2)."""
    exponent = (x.bits() - 0x3F3504F3) >> 23
    mantissa = (x.bits() - (exponent << 23)).as_floats()
    return mantissa, Vec(x.code, x.code.builder.sitofp(exponent.value, x.value.type))


def _get_special_log(x: Vec) -> tuple[Int, Vec]:
    """Return the mask of positive finite `x`, and the logarithm of the other elements."""
    return (x > 0) & (x < math.inf), x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))


def emit_log(x: Vec) -> Vec:
    m, e = _split_exponent(x)
    s = (m - 1) / (m + 1)  # log m = 2 atanh(s)
    series = (s * s * s).fma(_evaluate_polynomial(s * s, [2 / 3, 2 / 5, 2 / 7, 2 / 9]), s + s)
    is_regular, special = _get_special_log(x)
    return is_regular.select(e.fma(_LN2_HIGH, e.fma(_LN2_LOW, series)), special)


def _emit_log2_float64(x: Vec) -> Vec:
    """Return log2(x) to about 1e-11, so that exact powers and logarithms round to their exact values."""
    m, e = map(_to_float64, _split_exponent(x))
    s = (m - 1.0) / (m + 1.0)
    series = s * _evaluate_polynomial(s * s, [2 / math.log(2) / k for k in range(1, 14, 2)])
    is_regular, special = _get_special_log(x)
    return is_regular.select(e + series, _to_float64(special))


def emit_log1p(x: Vec) -> Vec:
    rounded = x + 1  # the factor x / (rounded - 1) cancels this rounding error
    return (rounded.equals(1) | x.equals(math.inf)).select(x, emit_log(rounded) * (x / (rounded - 1)))


def emit_erf(x: Vec) -> Vec:
    magnitude = x.apply("fabs")
    tail = 1 - emit_exp(_evaluate_polynomial(_clamp_range(magnitude - 1, 0, 3), _LOG_ERFC))
    return (magnitude < 1).select(x * _evaluate_polynomial(x * x, _ERF), tail.apply("copysign", x))


def emit_fmod(a: Vec, b: Vec) -> Vec:
    """Exact. Each iteration removes 28 bits of the quotient, whose product with b is exact in float64."""
    dividend, divisor = _to_float64(a.apply("fabs")), _to_float64(b.apply("fabs"))
    remainder = Variable(dividend)
    with a.code.while_loop(lambda: _is_any_set(_call_intrinsic("fabs", remainder.get()) >= divisor)):
        quotient = remainder.get() / divisor
        scaled = quotient * (2.0**25 + 1)  # Veltkamp splitting
        remainder.set(remainder.get() - _round_float64(scaled - (scaled - quotient)) * divisor)
    magnitude = _to_float32((remainder.get() < 0.0).select(remainder.get() + divisor, remainder.get()))
    return (dividend < divisor).select(a, b.not_equals(b).select(b, magnitude.apply("copysign", a)))


def _emit_shifted_sin(x: Vec, phase: float) -> Vec:
    """Return `sin(x + phase * pi)`, reducing the argument in float64."""
    angle, is_large = Variable(_to_float64(x)), x.apply("fabs") > 1e6
    with x.code.if_then(_is_any_set(is_large)):  # Payne-Hanek reduction to [-pi, pi]
        periods = _to_float64(x.like(0))
        for term in _INVERSE_TAU_TERMS:
            product = angle.get() * term
            periods = periods + (product - _round_float64(product))
            periods = periods - _round_float64(periods)
        angle.set(is_large.select(periods * math.tau, angle.get()))
    half_periods = (
        _round_float64(angle.get() * (1 / math.pi) + phase) + 0.0
    )  # +0.0 keeps the sign of x = -0.0
    reduced = angle.get() - (half_periods - phase) * _PI_HIGH - (half_periods - phase) * _PI_LOW
    is_even = (_round_float64(half_periods * 0.5) * 2.0).equals(half_periods)
    return emit_odd_polynomial(_to_float32(is_even.select(reduced, -reduced)), _SIN)


def emit_odd_polynomial(r: Vec, coefficients: Sequence[float]) -> Vec:
    return (r * r * r).fma(_evaluate_polynomial(r * r, coefficients), r).apply("copysign", r)


def emit_atan(x: Vec) -> Vec:
    is_large = x.apply("fabs") > 1
    angle = emit_odd_polynomial(is_large.select(1 / x, x), _ATAN)
    return is_large.select(x.like(math.pi / 2).apply("copysign", x) - angle, angle)


def _emit_exp2_float64(x: Vec) -> Vec:
    """Return 2^x as float32, for a float64 `x`."""
    x = _clamp_range(x, -160.0, 160.0)
    n = _round_float64(x)
    taylor = [math.log(2) ** k / math.factorial(k) for k in range(10)]
    result, exponent = _to_float32(_evaluate_polynomial(x - n, taylor)), _to_float32(n)
    half = (exponent * 0.5).apply("floor")
    for part in (half, exponent - half):  # 2^n itself can be outside float32's range
        result = result * ((part + _ROUNDING_BIAS).bits() << 23).as_floats()
    return result


def emit_pow(a: Vec, b: Vec) -> Vec:
    magnitude = _emit_exp2_float64(_to_float64(b) * _emit_log2_float64(a.apply("fabs")))
    half = b * 0.5
    integer_power = half.apply("floor").equals(half).select(magnitude, magnitude.apply("copysign", a))
    fractional_power = ((a < 0) & (a > -math.inf)).select(math.nan, magnitude)
    result = b.apply("floor").equals(b).select(integer_power, fractional_power)
    is_one = b.equals(0) | a.equals(1) | (a.equals(-1) & b.apply("fabs").equals(math.inf))
    return is_one.select(1, result)


def emit_maximum(a: Vec, b: Vec) -> Vec:
    return ((a > b) | a.not_equals(a)).select(a, b)


def _create_comparison(compare: Callable[[Vec, Vec], Int]) -> Callable[[Vec, Vec], Vec]:
    return lambda a, b: compare(a, b).select(a.like(1), 0)


ELEMENTWISE: dict[str, Callable[..., Vec]] = {
    "add": Vec.__add__,
    "sub": Vec.__sub__,
    "mul": Vec.__mul__,
    "div": Vec.__truediv__,
    "neg": Vec.__neg__,
    "abs": lambda a: a.apply("fabs"),
    "relu": lambda a: (a < 0).select(0, a),
    "maximum": emit_maximum,
    "minimum": lambda a, b: ((a < b) | a.not_equals(a)).select(a, b),
    "where": lambda c, a, b: c.not_equals(0).select(a, b),
    "lt": _create_comparison(Vec.__lt__),
    "le": _create_comparison(Vec.__le__),
    "eq": _create_comparison(Vec.equals),
    "floor": lambda a: a.apply("floor"),
    "round": lambda a: a.apply("rint"),
    "sqrt": lambda a: a.apply("sqrt"),
    "exp": emit_exp,
    "expm1": emit_expm1,
    "log": emit_log,
    "log2": lambda a: _to_float32(_emit_log2_float64(a)),
    "log10": lambda a: _to_float32(_emit_log2_float64(a) * math.log10(2)),
    "log1p": emit_log1p,
    "pow": emit_pow,
    "tanh": emit_tanh,
    "sigmoid": emit_sigmoid,
    "softplus": lambda a: (a < 0).select(0, a) + emit_log1p(emit_exp(-a.apply("fabs"))),
    "erf": emit_erf,
    "sin": lambda a: _emit_shifted_sin(a, 0.0),
    "cos": lambda a: _emit_shifted_sin(a, 0.5),
    "atan": emit_atan,
    "fmod": emit_fmod,
}

# The identity and the combining function of each reduction.
REDUCERS: dict[str, tuple[float, Callable[[Vec, Vec], Vec]]] = {
    **dict.fromkeys(("sum", "view_sum"), (0.0, Vec.__add__)),
    **dict.fromkeys(("amax", "view_max"), (-math.inf, emit_maximum)),
}
