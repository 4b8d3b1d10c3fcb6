"""A loop that cannot be pipelined gets the direct schedule, and its module gives the reason.

Each kernel is named after the construct that prevents pipelining.
"""

import linecache
import re

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp

UNPIPELINABLE_KERNELS = []
ARGUMENTS = torch.zeros(20, 2, 128), torch.tensor([0, 5, 20])


def register_unpipelinable(reason):
    """Register a kernel whose fallback message has `reason` and the line marked `# here`."""

    def register_kernel(function):
        UNPIPELINABLE_KERNELS.append(
            pytest.param(helion.kernel(function), reason, id=function.__name__)
        )

    return register_kernel


@register_unpipelinable("a `while`")
def while_loop(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        n = offsets[1]
        while n > 3:  # here
            n = n - 1
        out[t, :, :] = x[t, :, :] + n
    return out


@register_unpipelinable("an atomic")
def atomics(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        hl.atomic_add(out, [t, 0, slice(None)], x[t, 0, :])  # here
    return out


@register_unpipelinable("has a mask")
def extra_mask(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = hl.load(x, [t, 0, slice(None)], extra_mask=hl.arange(128)[None, :] < 3)  # here
        out[t, :, :] = y[:, None, :]
    return out


@register_unpipelinable("dimension -3")
def two_dimensions(x, offsets):
    flat = x.view(x.size(0), -1)
    out = torch.zeros_like(flat)
    for t in hl.tile(x.size(0)):
        out[t, :] = flat[t, :]  # here
    return out


@register_unpipelinable("through a table that the tile indexes")
def strided_rows(x, offsets):
    out = torch.zeros_like(x)
    for h in hl.grid(x.size(1)):
        for t in hl.tile(x.size(0) // 2):
            y = x[t.index * 2, h, :]  # here
            out[t, h, :] = y
    return out


@register_unpipelinable("exactly the 2 heads of `out`")
def some_heads(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, 0, :] = x[t, 0, :]  # here
    return out


@register_unpipelinable("mixes values of different heads")
def sum_over_heads(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        total = x[t, :, :].sum(1, keepdim=True)  # here
        out[t, :, :] = x[t, :, :] / total
    return out


@register_unpipelinable("the tile that is stored")
def sum_over_the_stored_tile(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        total = x[t, :, :].sum(0)  # here
        out[t, :, :] = x[t, :, :] / total[None, :, :]
    return out


@register_unpipelinable("size of a tile")
def tile_number(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :] + t.id  # here
    return out


@register_unpipelinable("inside two tile loops")
def store_in_the_inner_loop(x, offsets):
    out = torch.zeros_like(x)
    for tq in hl.tile(x.size(0)):
        for tk in hl.tile(x.size(0)):
            out[tk, :, :] = x[tk, :, :] + tq.begin  # here
    return out


@register_unpipelinable("outside every tile loop")
def store_for_each_sequence(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(2):
        out[b, :, :] = x[b, :, :]  # here
    return out


@register_unpipelinable("must follow one another")
def three_nested_loops(x, offsets):
    out = torch.zeros_like(x)
    for tq in hl.tile(x.size(0)):
        acc = x[tq, :, :]
        for tk in hl.tile(offsets[1]):
            acc = acc + x[tk, :, :].sum(0)[None]
            for tj in hl.tile(offsets[2]):  # here
                acc = acc - x[tj, :, :].sum(0)[None]
        out[tq, :, :] = acc
    return out


@register_unpipelinable("depend on the outer tile")
def causal_bound(x, offsets):
    out = torch.zeros_like(x)
    for tq in hl.tile(x.size(0)):
        acc = x[tq, :, :]
        for tk in hl.tile(tq.end):  # here
            acc = acc + x[tk, :, :].sum(0)[None]
        out[tq, :, :] = acc
    return out


@register_unpipelinable("`if` around a store")
def conditional_store(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        if offsets[1] > 0:  # here
            out[t, :, :] = x[t, :, :]
    return out


@register_unpipelinable("which the same loop writes")
def read_and_write(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] += x[t, :, :]  # here
    return out


@register_unpipelinable("int16")
def narrow_integers(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :].short().float()  # here
    return out


@register_unpipelinable("does not depend on `tq`")
def state_without_rows(x, offsets):
    out = torch.zeros_like(x)
    for tq in hl.tile(x.size(0)):
        total = hl.zeros([x.size(1), x.size(2)])
        for tk in hl.tile(x.size(0)):  # here
            total = total + x[tk, :, :].sum(0)
        out[tq, :, :] = x[tq, :, :] / total[None]
    return out


@pytest.mark.parametrize(("kernel", "text"), UNPIPELINABLE_KERNELS)
def test_fallback_reason_names_the_source_line(kernel, text):
    source = hp.compile(kernel, "tpu:v6e").source(*ARGUMENTS)
    comments = " ".join(line[2:] for line in source.splitlines() if line.startswith("# "))
    reason = re.search(r"The direct schedule.*?\(line (\d+)\)", comments)
    assert text in reason[0]
    assert linecache.getline(__file__, int(reason[1])).endswith("# here\n")


def test_each_top_level_loop_has_its_own_schedule(target):
    @helion.kernel
    def kernel(x, offsets):
        doubled = torch.zeros_like(x)
        out = x.new_zeros([2, 2, 128])
        for t in hl.tile(x.size(0)):
            doubled[t, :, :] = x[t, :, :] * 2
        for b in hl.grid(2):
            out[b, :, :] = doubled[offsets[b], :, :]
        return out

    x, offsets = torch.arange(5120.0).view(20, 2, 128), ARGUMENTS[1]
    function = hp.compile(kernel, target)
    if target != "triton":  # Its one emitter names no schedule.
        assert function.source(x, offsets).count("# The direct schedule") == 1
    assert torch.equal(function(x, offsets), x[[0, 5]] * 2)
