"""Unsupported kernels raise `CompileError` at the user's line, with a hint.

Each kernel is named after the error that it contains.
"""

import ast
import functools
import re
from pathlib import Path

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas import frontend
from helion_pallas.ir.nodes import Type
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.split_int64 import check_concurrent_atomics
from tests.gradients.test_loops import center_each_tile, multiply_in_memory, take_atomic_maximum

ERROR_CASES = []
X, OFFSETS = torch.zeros(20, 2, 128), torch.tensor([0, 5, 20])
LONG_VECTOR = torch.empty(2**31 + 8, device="meta")
LARGE_MATRIX = torch.empty(65536, 65536, device="meta")


def expect_compile_error(message, target="tpu:v6e", config=None, x=X, offsets=OFFSETS):
    """Return a decorator that registers a kernel that fails with `message` at its `# here` line."""

    def register_kernel(function):
        compiled = hp.compile(helion.kernel(function), target, config)
        ERROR_CASES.append(pytest.param(compiled, (x, offsets), message, id=function.__name__))

    return register_kernel


@expect_compile_error("`lgamma` is not supported")
def unknown_operation(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = torch.lgamma(x[t, :, :])  # here
    return out


@expect_compile_error("Helion rejects this kernel")
def mismatched_shapes(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, 0, :] = x[t, 0, :] @ x[t, 0, :]  # here
    return out


@expect_compile_error("fails internally, with AssertionError")
def host_gather_of_rows(x, offsets):
    rows = x[offsets]  # here
    out = torch.zeros_like(rows)
    for t in hl.tile(rows.size(0)):
        out[t, :, :] = rows[t, :, :]
    return out


@expect_compile_error("`flip` is not supported")
def unknown_host_operation(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    return out.flip(0)  # here


@expect_compile_error("taken before a device loop wrote")
def stale_view(x, offsets):
    out = torch.zeros_like(x)
    top = out[:3]
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    return top  # here


@expect_compile_error("torch.float64 is not supported")
def double_precision(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :].double().float()  # here
    return out


@expect_compile_error("An integer power needs")
def integer_power(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :] + offsets[1] ** offsets[2]  # here
    return out


@expect_compile_error("A matmul of")
def integer_matmul(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = x[t, 0, :].to(torch.int32)
        out[t, 0, :] = y @ hl.zeros([128, 128], dtype=torch.int32)  # here
    return out


@expect_compile_error("on a Python number")
def number_function(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        for h in hl.grid(2):
            out[t, h, :] = x[t, h, :] + 3**h  # here
    return out


@expect_compile_error("the value's size on every other axis")
def narrow_gather(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = x[t, :, :].gather(2, hl.zeros([t, 1, 128], dtype=torch.int64))  # here
        out[t, :, :] = y
    return out


@expect_compile_error("sliced only with fixed bounds")
def slice_of_a_tile(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = torch.narrow(x[t, :, :], 0, 0, 1)  # here
        out[t, :, :] = y
    return out


@expect_compile_error("viewed as another dtype")
def device_bitcast(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :].view(torch.int32).float()  # here
    return out


@expect_compile_error("nor a tile size")
def doubled_tile(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = torch.cat([x[t, 0, :], x[t, 1, :]])  # here
        out[t, 0, :] = y.sum(0)[None, :]
    return out


@expect_compile_error("would place out-of-bounds rows of `t`")
def partial_tile_as_minor_axis(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0), block_size=8):
        y = x[t, 0, :].reshape(128, t)  # here
        out[t, 0, :] = y.T
    return out


@expect_compile_error("`cat` along a tile's axis")
def concatenated_tiles(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0), block_size=8):
        y = torch.cat([x[t, 0, :], x[t, 1, :]])  # here
        out[t, 0, :] = y.sum(0)[None, :]
    return out


@expect_compile_error("`torch.rand_like` uses torch's generator")
def unseeded_random(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = torch.rand_like(x[t, :, :])  # here
    return out


@expect_compile_error("Helion rejects this kernel: Direct use of host tensor 'offsets'")
def host_tensor_without_index(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :] + offsets.sum()  # here
    return out


@expect_compile_error("does not broadcast to this block")
def transposed_store(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, 0, :] = x[t, 0, :].T  # here
    return out


@expect_compile_error("does not broadcast")
def mismatched_mask(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = hl.load(x, [t, 0, slice(None)], extra_mask=t.index < 3)  # here
        out[t, 0, :] = y
    return out


@expect_compile_error("must be adjacent")
def nonadjacent_index_tensors(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = x[t.index[:, None], :, hl.arange(128)[None, :]]  # here
        out[t, 0, 0] = y.sum()
    return out


@expect_compile_error("kind of index")
def boolean_index(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, 0, 0] = x[x[t, 0, 0], 0, 0]  # here
    return out


@expect_compile_error("must be a single number")
def vector_condition(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        if x[t, 0, 0] > 0:  # here
            out[t, :, :] = x[t, :, :]
    return out


@expect_compile_error("start as the same tensor")
def aliased_initial_values(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        a = x[t, :, :]
        b = a.contiguous()
        for _ in hl.grid(offsets[1]):  # here
            a, b = a + b, b * 2
        out[t, :, :] = a + b
    return out


@expect_compile_error("takes a variable")
def inline_jagged_lengths(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        for k in hl.jagged_tile(t.index + 1):  # here
            out[t, 0, k] = x[t, 0, k]
    return out


@expect_compile_error("the parent of an `hl.jagged_tile`")
def id_of_a_parent_tile(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(2, block_size=2):
        lengths = offsets[t]
        for k in hl.jagged_tile(lengths):
            out[t, 0, k] = x[t, 0, k] + t.id  # here
    return out


@expect_compile_error("Atomics on uint8")
def byte_atomics(x, offsets):
    out = x.new_zeros([20], dtype=torch.uint8)
    for t in hl.tile(20):
        hl.atomic_add(out, [t], 1)  # here
    return out


@expect_compile_error("was not allocated contiguous")
def transposed_allocation(x, offsets):
    out = torch.zeros_like(x.transpose(0, 1))
    for t in hl.tile(20):
        out[0, t, :] = x[t, 0, :]  # here
    return out


@expect_compile_error("earlier contents are used")
def value_from_before_an_update(x, offsets):
    before = x * 2
    for t in hl.tile(20):
        x[t, :, :] = 1.0
    return x, before  # here


@expect_compile_error("neither returns a tensor")
def no_result(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(20):  # here
        out[t, :, :] = x[t, :, :]


@expect_compile_error("plain integer bounds")
def bound_from_a_tensor(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(offsets[1]):  # here
        out[t, :, :] = x[t, :, :]
    return out


@expect_compile_error("holds at most")
def oversized_value(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(20):
        y = hl.arange(131072)[:, None] * x[b, 0, :][None, :]  # here
        out[b, 0, :] = y.sum(0)
    return out


@expect_compile_error("must return a tensor")
def number_as_result(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    return out, 3  # here


@expect_compile_error("cannot read a tensor's contents")
def host_item_call(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    return out * offsets[0].item()  # here


@expect_compile_error("can change only")
def host_changes_an_argument(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    x.add_(1)  # here
    return out


@expect_compile_error("A view of float32 as int32")
def host_bitcast(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    return out.view(torch.int32)  # here


@expect_compile_error("Negative padding")
def negative_padding(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    return torch.nn.functional.pad(out, (-1, 0))  # here


@expect_compile_error("has no value here")
def size_from_a_loop(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        for n in hl.grid(1, 3):
            for k in hl.tile(128, block_size=n):
                out[t, 0, k] = x[t, 0, k]  # here
    return out


@expect_compile_error("written through an index")
def store_into_a_value(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = x[t, 0, :]
        hl.store(y, [t, 0], 1.0)  # here
        out[t, 0, :] = y
    return out


@expect_compile_error("mix of index tensors")
def matrix_and_vector(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        y = x[t.index[:, None], :, offsets[0]]  # here
        out[t, 0, 0] = y.sum()
    return out


@expect_compile_error("only with `:` and `None`")
def part_of_an_index(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, 0, 0] = t.index[0]  # here
    return out


@expect_compile_error("neither an argument")
def tensor_from_a_list(x, offsets):
    out = torch.zeros_like(x)
    scales = torch.tensor([1.0, 2.0], device=x.device)  # here
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :] * scales[None, :, None]
    return out


@expect_compile_error("not supported in host code")
def helion_call(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :, :] = x[t, :, :]
    return out * hl.cumsum(x, 0)  # here


@expect_compile_error("do not fit the 128 MiB", x=torch.empty(64, 2**21, device="meta"))
def oversized_cache_lines(x, offsets):
    out = x.new_zeros([x.size(0)])
    for b in hl.grid(x.size(0)):  # here
        out[b] = x[b, :].sum()
    return out


@expect_compile_error("along the lanes", config=hp.Config(transpose=True, block_sizes=(16, 16)))
def transposed_block_below_lane_count(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):  # here
        out[t, :, :] = x[t, :, :]
    return out


@expect_compile_error("MiB of VMEM, and v6e has", config=hp.Config(block_sizes=(2**18, 8)))
def oversized_blocks(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):  # here
        out[t, :, :] = x[t, :, :]
    return out


@expect_compile_error("has block size 8", config=hp.Config(block_sizes=(8, 8)), x=X.bfloat16())
def misaligned_blocks(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):  # here
        out[t, :, :] = x[t, :, :]
    return out


@expect_compile_error("bytes of SMEM", offsets=torch.zeros(300_000).int())
def many_sequences(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):  # here
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :] = x[t, :, :]
    return out


@expect_compile_error("loop bound is 4,294,967,296", x=LARGE_MATRIX)
def count_in_inner_loop(x, offsets):
    out = x.new_zeros([8])
    for t in hl.tile(8):
        total = hl.zeros([t])
        for _ in hl.grid(0, x.numel(), 65536):  # here
            total = total + 1
        out[t] = total
    return out


@expect_compile_error("trip count of this loop is 4,294,967,296", x=LARGE_MATRIX)
def increment_each_element(x, offsets):
    out = torch.empty_like(x)
    for i, j in hl.grid([x.size(0), x.size(1)]):  # here
        out[i, j] = x[i, j] + 1
    return out


@expect_compile_error("Axis 0 of `x` has size 2,147,483,656", x=LONG_VECTOR)
def gather_from_long_axis(x, offsets):
    out = x.new_empty([8])
    for t in hl.tile(8):
        out[t] = x[t.index * t.index]  # here
    return out


@expect_compile_error("index is 4,294,967,296", x=torch.empty(2**32 + 8, device="meta"))
def read_constant_index(x, offsets):
    out = x.new_empty([8])
    for t in hl.tile(8):
        out[t] = x[4294967296]  # here
    return out


@expect_compile_error("Axis 0 of `flat`", x=torch.empty(65536 + 8, 65536, device="meta"))
def read_flat_with_large_offset(x, offsets):
    flat = x.view(-1)
    out = x.new_empty([8, 65536])
    for i, j in hl.tile([8, 65536]):
        out[i, j] = flat[i.index[:, None] * x.size(1) + j.index[None, :] + 4294967296]  # here
    return out


@expect_compile_error(
    "offset or a stride of the view `tail` is 4,294,967,296",
    x=torch.empty(65536 + 8, 65536, device="meta"),
)
def store_through_distant_view(x, offsets):
    out = torch.zeros_like(x)
    tail = out[65536:]
    for i, j in hl.tile([8, 65536]):
        tail[i, j] = x[i, j]  # here
    return out


@expect_compile_error("element count of this `argmax` is 4,294,967,296", x=LARGE_MATRIX)
def find_maximum_on_host(x, offsets):
    index = x.argmax()  # here
    out = x.new_empty([8])
    for t in hl.tile(8):
        out[t] = x[t, 0]
    return out, index


@expect_compile_error("counts along an axis of size 2,147,483,656", x=LONG_VECTOR)
def count_on_host(x, offsets):
    positive_count = (x > 0).sum()  # here
    head = x[:8]
    out = torch.empty_like(head)
    for t in hl.tile(8):
        out[t] = head[t]
    return out, positive_count


@expect_compile_error(
    "do not fill whole registers", config=hp.Config(block_sizes=(8, 8)), x=X.bfloat16()
)
def misaligned_gather_blocks(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(2):  # here
        out[t, :, :] = x[offsets[t], :, :]
    return out


@expect_compile_error("of shared memory", "triton", x=torch.empty(64, 8192, device="meta"))
def oversized_matmul(x, offsets):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):  # here
        acc = x[t, :]
        for k in hl.tile(x.size(0)):
            acc = acc + acc @ x[k, :].T @ x[k, :]
        out[t, :] = acc
    return out


@expect_compile_error("This print would never run")
def print_in_an_unused_loop(x, offsets):
    for t in hl.tile(x.size(0)):
        print("x", x[t, 0, 0])  # here
    return x + 1


@expect_compile_error("mismatched shapes: float32[rows, 128] and float32[columns, 128]")
def mismatched_tiles(x, offsets):
    out = torch.zeros_like(x)
    for rows, columns in hl.tile([x.size(0), x.size(0)]):
        out[rows, 0, :] = x[rows, 0, :] + x[columns, 0, :]  # here
    return out


@expect_compile_error("a (128) must match the size of tensor b (rows)")
def mismatched_tile_and_axis(x, offsets):
    out = torch.zeros_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, 0, :] = x[rows, 0, :] + x[rows, 0, 0]  # here
    return out


@helion.kernel
def take_int64_maximum(x):
    out = torch.zeros_like(x)
    for t in hl.tile(3):
        hl.atomic_max(out, [t], x[t])
    return out


@functools.cache
def get_compile_error(compiled, arguments):
    with pytest.raises(hp.CompileError) as caught:
        compiled.source(*arguments)
    return caught.value


@pytest.mark.parametrize(("compiled", "arguments", "message"), ERROR_CASES)
def test_the_error_has_a_message_a_line_and_a_hint(compiled, arguments, message):
    error = get_compile_error(compiled, arguments)
    assert message in error.problem
    assert error.location.file == __file__
    assert error.location.text.endswith("# here")
    assert error.location.text in str(error)
    assert error.instead or "Helion rejects" in error.problem


def test_every_compile_error_message_has_a_case():
    """The literal parts of each message in the source must match an error that a test raises."""
    untested, messages = [], [get_compile_error(*case.values[:2]).problem for case in ERROR_CASES]
    for kernel in (center_each_tile, multiply_in_memory, take_atomic_maximum):
        out = hp.compile(kernel, "xla")(torch.ones(8, 8, requires_grad=True))
        with pytest.raises(hp.CompileError) as caught:
            out.sum().backward()
        messages.append(caught.value.problem)
    specs = {"x": frontend.ArraySpec(Type(DType.INT64, (3,)))}
    program = frontend.trace_kernel(frontend.KernelSource(take_int64_maximum), specs)
    with pytest.raises(hp.CompileError, match="an int64 atomic") as caught:
        check_concurrent_atomics(program)
    messages.append(caught.value.problem)
    for path in Path(hp.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(callee, [ast.Constant() | ast.JoinedStr() as message_node, *_]) if (
                    re.search("CompileError|Unsupported", ast.unparse(callee))
                ):
                    parts = getattr(message_node, "values", [message_node])
                    text = ".*".join(
                        re.escape(x.value) for x in parts if isinstance(x, ast.Constant)
                    )
                    if not any(re.search(text, message) for message in messages):
                        untested.append(f"{path.name}:{node.lineno} {text}")
    assert not untested
