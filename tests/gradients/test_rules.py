"""The derivative of each operation equals torch's, also at non-smooth points and special cases."""

import helion
import helion.language as hl
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from tests.gradients.checks import assert_gradients_match

POINTS = torch.tensor([-2.0, -1.0, -0.5, 0.0, 0.25, 0.5, 1.0, 2.0])

ELEMENTWISE = {
    "kinks": lambda x, y: x.relu() * 3 + x.clamp(-1, 1) * 5 + x.abs() * 7 + torch.maximum(x, y),
    "limits": lambda x, y: torch.minimum(x, y) + x.clamp(min=0) * 3 + y.clamp(max=0.5) * 5,
    "smooth": lambda x, y: x.exp() * y.tanh() + x.sigmoid() * y.erf() + x.sin() * y.cos().exp2(),
    "roots": lambda x, y: (x + 3).sqrt() / (y + 4).rsqrt() + (x + 3).log() * (y + 3).log1p(),
    "powers": lambda x, y: (x + 3) ** y + y**3 + (x + 3) ** 1.5,
    "logarithms": lambda x, y: (x + 3).log2() * (y + 9).log10(),
    "angles": lambda x, y: x.atan() + torch.atan2(x, y + 3) + (y / 4).asin() + (x / 4).acos(),
    "steps": lambda x, y: x.floor() * y + x % (y + 4) + x.fmod(0.7) + x.sign() + y.round(),
    "activations": lambda x, y: F.silu(x) * F.gelu(y) + F.softplus(x) + F.leaky_relu(y),
    "hyperbolic": lambda x, y: x.sinh() * y.cosh() + x.expm1(),
    "detach": lambda x, y: x + (x.round() - x).detach() * y,
    "slices": lambda x, y: torch.cat([x[:, :], y], 1).roll(3, 1).split(8, 1)[1] * x.flip(1),
    "extrema": lambda x, y: x * y.amax(1, keepdim=True) + (x * y).amin(1, keepdim=True),
}


@helion.kernel
def apply_on_device(x, y, function):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = function(x[t, :], y[t, :])
    return out


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "kinks")) for x in ELEMENTWISE]
)
def test_device_operation_has_the_gradient_of_torch(name):
    x, y = torch.meshgrid(POINTS, POINTS, indexing="xy")
    assert_gradients_match(
        hp.compile(apply_on_device, "xla"),
        lambda x, y, function: function(x, y),
        (x.contiguous(), y.contiguous(), ELEMENTWISE[name]),
    )


@helion.kernel
def combine_on_host(x, weights, scale):
    rows = torch.cat([x[1::2], (x[:3] @ weights).cumsum(0)]).T.reshape(-1, 4)
    frozen = weights.detach().sum(0)
    out = torch.empty_like(rows)
    for t in hl.tile(rows.size(0)):
        out[t, :] = rows[t, :] * frozen[None, :] * scale
    return out.sum(1).exp()


def test_host_operations_have_the_gradients_of_torch():
    def reference(x, weights, scale):
        rows = torch.cat([x[1::2], (x[:3] @ weights).cumsum(0)]).T.reshape(-1, 4)
        return (rows * weights.detach().sum(0) * scale).sum(1).exp()

    generator = torch.Generator().manual_seed(0)
    x, weights = (torch.randn(rows, 4, generator=generator) / 2 for rows in (7, 4))
    arguments = x, weights, torch.tensor(0.5)
    assert_gradients_match(hp.compile(combine_on_host, "xla"), reference, arguments)


@helion.kernel
def project_valid_rows(x, weights, scales, is_valid):
    out = torch.empty_like(x)
    scaled = x * scales
    for t in hl.tile(x.size(0)):
        projected = torch.tanh(scaled[t, :] @ weights[:, :])
        out[t, :] = torch.where(is_valid[t][:, None], projected, 0.0)
    return out


def test_a_masked_nan_reaches_no_gradient():
    generator = torch.Generator().manual_seed(0)
    x, weights, scales = (torch.randn(n, 8, generator=generator) for n in (6, 8, 1))
    is_valid = torch.tensor([True, False, True, True, False, True])
    x[~is_valid] = torch.nan

    def reference(x, weights, scales, is_valid):
        projected = torch.tanh(x[is_valid] * scales @ weights)
        return torch.zeros_like(x).index_put((is_valid,), projected)

    arguments = x, weights, scales, is_valid
    assert_gradients_match(hp.compile(project_valid_rows, "xla"), reference, arguments)
