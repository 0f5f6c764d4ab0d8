"""The elementwise operations as Triton expressions. All of them propagate NaN.

`tl.exp` and `tl.sqrt` are hardware approximations, and `tl.maximum` ignores NaN. The functions therefore come
from libdevice, as in torch's CUDA kernels, and the extrema use `tl.where`.
"""

_LIBDEVICE_OPS = ("exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos", "atan")

ELEMENTWISE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "tl.div_rn({0}, {1})",
    "neg": "{0} * -1.0",  # Triton's negation subtracts from zero, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "maximum": "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
    "minimum": "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    "where": "tl.where({0} != 0.0, {1}, {2})",
    "lt": "tl.where({0} < {1}, 1.0, 0.0)",
    "le": "tl.where({0} <= {1}, 1.0, 0.0)",
    "eq": "tl.where({0} == {1}, 1.0, 0.0)",
    "floor": "tl.floor({0})",
    "round": "libdevice.rint({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "pow": "libdevice.pow({0}, {1})",
    "fmod": "libdevice.fmod({0}, {1})",
    "sigmoid": "1.0 / (1.0 + libdevice.exp(-{0}))",
    "softplus": "tl.where({0} < 0.0, 0.0, {0}) + libdevice.log1p(libdevice.exp(-tl.abs({0})))",
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE_OPS},
}

# `tl.sum` and `tl.max` are themselves jit functions, which the interpreter can call only if TRITON_INTERPRET
# was set before Triton was imported.
_SUM = "tl.reduce({0}, {axis}, tl.standard._sum_combine, keep_dims=True)"
_MAX = "tl.reduce({0}, {axis}, tl.standard._elementwise_max, keep_dims=True)"

# The identity element, the elementwise op that combines tiles, and the reduction of a tile along `axis`.
REDUCTION_TEMPLATES = {
    "sum": (0.0, "add", _SUM),
    "amax": (
        float("-inf"),
        "maximum",
        _MAX.format("tl.where({0} != {0}, 0.0, {0})", axis="{axis}")
        + " + "
        + _SUM.format("tl.where({0} != {0}, {0}, -0.0)", axis="{axis}"),
    ),
}
REDUCERS = REDUCTION_TEMPLATES | {
    "view_sum": REDUCTION_TEMPLATES["sum"],
    "view_max": REDUCTION_TEMPLATES["amax"],
}
