"""Complex64 cells against the complex128 loop."""

import copy

import pytest
import torch
from torch import nn

import gatework as gw
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

SIZE = 4


class ComplexCell(nn.Module):
    """Carries its complex state as interleaved real and imaginary parts."""

    def __init__(self, update):
        super().__init__()
        self.update = update
        self.phase = nn.Parameter(torch.randn(SIZE))
        self.input_matrix = nn.Parameter(torch.randn(SIZE, 3, dtype=torch.complex64) / 2)
        self.matrix = nn.Parameter(torch.randn(SIZE, SIZE, dtype=torch.complex64) / 3)
        self.register_buffer("bias", torch.randn(SIZE, dtype=torch.complex64))

    def forward(self, x, state=None):
        state = x.new_zeros(len(x), 2 * SIZE) if state is None else state
        z = torch.view_as_complex(state.reshape(len(x), SIZE, 2))
        u = x.to(z.dtype) @ self.input_matrix.T
        return torch.view_as_real(self.update(self, z, u).resolve_conj()).flatten(1)


def update_unitary(cell, z, u):
    z = nn.functional.linear(z, torch.matrix_exp(cell.matrix - cell.matrix.mH), cell.bias) + u
    return torch.polar(torch.relu(z.abs() + cell.phase), z.angle())


def update_in_place(cell, z, u):
    real = u.real * 2
    z = real.to(z.dtype).add_(z)
    real += 1
    z *= 0.5j
    return z + real


def update_with_views(cell, z, u):
    outer = torch.einsum("bi,bj->bij", z / 4, u.conj())
    halves = torch.bmm(outer, u[:, :, None]).squeeze(2).chunk(2, 1)
    return torch.cat([halves[1], u.real[:, :2]], 1) / 4 + outer.mT.mean(1) + u.sum(1, keepdim=True)


UPDATES = {
    "lru": lambda c, z, u: torch.exp(-c.phase.exp() + 1j * c.phase) * z + u,
    "s5": lambda c, z, u: (c.bias * u.real.sigmoid() * 0.3).exp() * z / 2 + (z @ c.matrix.mH).real - u,
    "unitary": update_unitary,
    "numbers": lambda c, z, u: (1 - z * (0.3 + 0.2j)) / (2 - 1j) + 1j * u.imag - (u.real + 2j) ** 2 / 9,
    "division": lambda c, z, u: z / (u + 4) + 1 / (u - 4j) + c.phase / (c.bias + u.abs() + 3) + (u + 4).log(),
    "conjugates": lambda c, z, u: (
        -z.conj() * 0.5 + u.conj().imag * c.bias.conj().imag + u * c.matrix[0].conj()
    ),
    "origin": lambda c, z, u: u + 0.3 * (z.abs() + z.angle() + z.sgn()) + torch.polar(u.real, u.imag),
    "where": lambda c, z, u: torch.where(u.real > 0, z, torch.full_like(u, 1j)) + u + torch.zeros_like(u),
    "detach": lambda c, z, u: z.detach() * 0.5 + u,
    "in place": update_in_place,
    "views": update_with_views,
}


def split_parts(results):
    return {
        name: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for name, t in results.items()
    }


def compare_with_loop(layer, **options):
    reference = copy.deepcopy(layer)
    for tensor in (*reference.parameters(), *reference.buffers()):
        tensor.data = tensor.data.to(torch.complex128 if tensor.is_complex() else torch.float64)
    x = torch.randn(4, 5, 3)
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(layer, x, **options)
    with gw.backend("reference"):
        expected = compute_outputs_and_gradients(reference, x.double(), **options)
    assert_close_by_norm(split_parts(actual), split_parts(expected))


@pytest.mark.parametrize("name", UPDATES)
def test_complex_cell_matches_loop(name):
    torch.manual_seed(0)
    compare_with_loop(gw.Recurrent(ComplexCell(UPDATES[name])))


def assign_real_part(cell, z, u):
    u.real.mul_(2)
    return z + u


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda c, z, u: (z + u).tanh(), r"(?s)`tanh` on complex tensors.*\(z \+ u\).tanh\(\).*z\.real"),
        (lambda c, z, u: u + 0 * z.mean(0), "`mean` mixes batch rows"),
        (assign_real_part, r"(?s)modifies a complex tensor.*u\.real\.mul_"),
        (lambda c, z, u: (z + u.cdouble()).cfloat(), "complex128"),
    ],
)
def test_unsupported_complex_operation_is_named(update, message):
    with pytest.warns(UserWarning, match=message):
        gw.Recurrent(ComplexCell(update))(torch.randn(2, 5, 3))
