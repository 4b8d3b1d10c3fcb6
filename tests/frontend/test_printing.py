"""`print` and `hl.device_print` in device loops."""

import re

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import pytest
import torch

import helion_pallas as hp
from tests.conftest import on_every_target

OFFSETS = torch.tensor([0, 3, 3, 9])


@helion.kernel
def sum_squares(x, offsets):
    out = torch.empty([offsets.size(0) - 1], dtype=x.dtype, device=x.device)
    for sequence in hl.grid(offsets.size(0) - 1):
        print("begin", offsets[sequence])
        total = hl.zeros([], dtype=torch.float32)
        for rows in hl.tile(offsets[sequence], offsets[sequence + 1], block_size=4):
            hl.device_print("rows", x[rows])
            total = total + (x[rows] * x[rows]).sum()
        if total > 10:
            print("large", total)
        print("end")
        print("end")
        out[sequence] = total
    return out


@helion.kernel
def print_dtypes(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        print('{0} {} "\\ %d', x[rows].bfloat16(), x[rows] > 1)
        print("wide", x[rows].long() * -(2**33))
        print("{text}")
        out[rows] = x[rows]
    return out


@helion.kernel
def sum_jagged_rows(x, offsets):
    out = torch.empty([offsets.size(0) - 1], dtype=x.dtype, device=x.device)
    for batch in hl.tile(offsets.size(0) - 1):
        starts = offsets[batch]
        lengths = offsets[batch.index + 1] - starts
        total = hl.zeros([batch], dtype=torch.float32)
        for rows in hl.jagged_tile(lengths):
            total = total + x[starts[:, None] + rows.index[None, :]].sum(1)
        print("total", total)
        out[batch] = total
    return out


def read_prints(capfd):
    """Return the prefix of each printed line, followed by the numbers after it."""
    jax.effects_barrier()
    lines = re.sub(r"(?m)^\(\d+, \d+, \d+\) +", "", capfd.readouterr().out).splitlines()
    return [
        (re.match("[a-z]*", line)[0], *map(float, re.findall(r"-?\d+\.?\d*", line)))
        for line in lines
    ]


def list_expected_prints(target):
    def pad_tile(*values):
        return (*values, 0, 0, 0)[:4] if target == "triton" else values

    ends = [("end",)] * 2
    first = [("begin", 0), ("rows", *pad_tile(0, 1, 2)), *ends]
    last = [("begin", 3), ("rows", 3, 4, 5, 6), ("rows", *pad_tile(7, 8)), ("large", 199), *ends]
    return [*first, ("begin", 3), *ends, *last]


@on_every_target
def test_each_print_runs_once_in_program_order(target, capfd):
    out = hp.compile(sum_squares, target)(torch.arange(9.0), OFFSETS)
    assert out.tolist() == [5, 0, 199]
    assert read_prints(capfd) == list_expected_prints(target)


@on_every_target
@pytest.mark.slow_on("interpret")
def test_the_backward_is_correct_and_prints_nothing(target, capfd):
    x = torch.arange(9.0, requires_grad=True)
    hp.compile(sum_squares, target)(x, OFFSETS).sum().backward()
    assert torch.equal(x.grad, 2 * x.detach())
    assert read_prints(capfd) == list_expected_prints(target)


@pytest.mark.jax
@pytest.mark.slow
def test_prints_run_under_jit_grad_and_vmap(capfd):
    function = hp.compile(sum_squares, "xla")
    compute_gradient = jax.grad(lambda x: function(x, OFFSETS.numpy()).sum())
    x = jnp.stack([jnp.arange(9.0)] * 2)
    assert jnp.array_equal(jax.jit(jax.vmap(compute_gradient))(x), 2 * x)
    assert read_prints(capfd) == 2 * list_expected_prints("xla")


@pytest.mark.slow
def test_a_new_batch_size_prints_no_padding(capfd):
    function = hp.compile(sum_squares, "xla")
    for sequence_count in (3, 5):
        function(torch.ones(2 * sequence_count + 3), torch.arange(sequence_count + 1))
        assert read_prints(capfd).count(("end",)) == 2 * sequence_count


@on_every_target
@pytest.mark.slow_on("interpret")
def test_the_prefix_stays_text_and_every_dtype_prints(target, capfd):
    hp.compile(print_dtypes, target)(torch.tensor([1.0, 2.0]))
    jax.effects_barrier()
    text = capfd.readouterr().out
    assert len(re.findall(r'\{0\} \{\} "\\+ %d:? +\[(1\. 2\.|0 1)', text)) == 2
    assert re.search(r"(?m)\{text\} *$", text)
    assert re.search("-8589934592 +-17179869184", text)


@on_every_target
@pytest.mark.slow
def test_a_tile_of_sequences_prints(target, capfd):
    hp.compile(sum_jagged_rows, target)(torch.arange(9.0), OFFSETS)
    assert read_prints(capfd) == [("total", 3), ("total", 0), ("total", 33)]


@helion.kernel
def print_sequences(x, offsets):
    out = torch.zeros_like(x)
    for sequence in hl.grid(offsets.size(0) - 1):
        for rows in hl.tile(offsets[sequence], offsets[sequence + 1]):
            print("sums", x[rows, :].sum(1))
            out[rows, :] = x[rows, :]
    return out


@pytest.mark.slow
@pytest.mark.jax
def test_an_unaligned_tile_prints_only_its_rows(target, capfd):
    hp.compile(print_sequences, target)(torch.arange(9.0)[:, None].repeat(1, 128) / 128, OFFSETS)
    assert read_prints(capfd) == [("sums", 0, 1, 2), ("sums", 3, 4, 5, 6, 7, 8)]


@pytest.mark.jax
def test_prints_lower_for_a_tpu():
    function = jax.jit(hp.compile(sum_squares, "tpu:v6e"))
    exported = jax.export.export(function, platforms=["tpu"])(jnp.ones(9), jnp.arange(4))
    assert "tpu_custom_call" in exported.mlir_module()
    function = jax.jit(hp.compile(print_dtypes, "tpu:v6e"))
    exported = jax.export.export(function, platforms=["tpu"])(jnp.ones(9))
    assert "tpu_custom_call" in exported.mlir_module()
