"""Remedies for constructs that have no lowering, in terms of operations that do."""

from gatework.compiler.frontend.tracer import UnsupportedCellError

_HINTS = {
    ("arange",): "To select one entry per batch row, write `a.gather(1, index[:, None])`.",
    ("multinomial",): "Sample with `(logits - torch.empty_like(logits).exponential_().log()).argmax(-1)`.",
    ("topk", "sort", "kthvalue", "median"): (
        "For a few of the largest entries, repeat `argmax`, and `scatter` -inf to each index."
    ),
    ("linalg_inv_ex", "_linalg_solve_ex", "linalg_cholesky_ex", "linalg_solve_triangular"): (
        "Write a small system in closed form, or as a sequence of rank-1 updates."
    ),
    ("_linalg_det", "_linalg_slogdet"): "Return the matrix as an output, and apply this after the loop.",
    ("_trilinear",): 'Write `torch.einsum("bi,oij,bj->bo", a, weight, b)`.',
    ("_cdist_forward",): "Write `(a[:, :, None] - b[:, None]).norm(dim=-1)`.",
    ("upsample_nearest1d", "upsample_nearest2d"): "Use `repeat_interleave` on each spatial axis.",
    ("im2col",): "Use `Tensor.unfold` on each spatial axis.",
    ("heaviside",): "Write `(a > 0).float()`.",
    ("floor_divide",): "Write `(a / b).floor()`.",
}


def get_operator_hint(name: str, default: str = "") -> str:
    return next((hint for names, hint in _HINTS.items() if name in names), default)


def create_row_mixing_error() -> UnsupportedCellError:
    hint = "Kernels run each batch row independently. Reduce, index and normalize along feature axes only."
    return UnsupportedCellError("mixes batch rows", hint=hint)
