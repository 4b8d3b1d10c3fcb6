"""The pass pipelines: which transforms run on each kernel, and in what order."""

from collections.abc import Callable, Container, Sequence

from helion_pallas.ir.direct import find_all_accesses, is_write
from helion_pallas.ir.graph import rewrite
from helion_pallas.ir.host import DirectLaunch, Launch, LaunchResult, Program
from helion_pallas.ir.nodes import Kernel, Node
from helion_pallas.ir.verify import verify_kernel
from helion_pallas.transforms.analyze_masks import analyze_masks, analyze_masks_of_each_loop
from helion_pallas.transforms.canonicalize_loop_nest import canonicalize_loop_nest
from helion_pallas.transforms.clamp_indices import clamp_indices
from helion_pallas.transforms.clamp_loops import clamp_loops
from helion_pallas.transforms.convert_accesses import convert_to_gather_scatter
from helion_pallas.transforms.defer_scales import defer_scales
from helion_pallas.transforms.drop_empty_accesses import drop_empty_accesses
from helion_pallas.transforms.drop_empty_loops import drop_empty_loops
from helion_pallas.transforms.fission_inner_loops import fission_inner_loops
from helion_pallas.transforms.hoist_invariants import hoist_invariants
from helion_pallas.transforms.mask_tails import mask_tails
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.split_heads import split_heads
from helion_pallas.transforms.widen_loop_bounds import widen_loop_bounds

type Pass = Callable[[Kernel], Kernel]

# For a launch that gets the pipelined schedule.
PASSES: list[Pass] = [
    split_heads,  # First: it distinguishes axes by node identity, and `simplify` merges nodes.
    simplify,
    widen_loop_bounds,  # After `simplify`, so that a bound and a mask share their terms.
    canonicalize_loop_nest,  # Later passes can use `AttentionLoopNest.from_kernel`.
    simplify,
    clamp_indices,
    hoist_invariants,
    mask_tails,
    simplify,
    analyze_masks,  # After `simplify`, so that a mask written twice is one node.
    defer_scales,
    simplify,
    drop_empty_loops,  # Last: it can remove the whole nest.
]

# For a `DirectLaunch`, whose loops run in source order.
SEQUENTIAL_PASSES: list[Pass] = [
    simplify,
    clamp_loops,
    convert_to_gather_scatter,
    drop_empty_accesses,
    mask_tails,
    simplify,
    analyze_masks_of_each_loop,
    simplify,
]


def run_passes(
    kernel: Kernel, excluded_passes: Container[Pass] = (), passes: Sequence[Pass] = PASSES
) -> Kernel:
    """Apply each of `passes` that is not in `excluded_passes`, and verify `kernel` after each."""
    verify_kernel(kernel)
    for run_pass in passes:
        if run_pass in excluded_passes:
            continue
        kernel = run_pass(kernel)
        try:
            verify_kernel(kernel)
        except Exception as error:
            error.add_note(f"after the pass {run_pass.__name__}")
            raise
    return kernel


def optimize_program(program: Program, excluded_passes: Container[Pass] = ()) -> Program:
    """Run the pipeline of each launch in `program`, except for `excluded_passes`."""

    def optimize_node(node: Node) -> Node:
        if isinstance(node, Launch):
            passes = SEQUENTIAL_PASSES if isinstance(node, DirectLaunch) else PASSES
            return node.replace(kernel=run_passes(node.kernel, excluded_passes, passes))
        if isinstance(node, LaunchResult) and not _writes_buffer(node.launch.kernel, node.buffer):
            # The passes removed every store, so the buffer keeps its initial value.
            return node.launch.get_operand(node.buffer)
        return node

    results = rewrite(program.results, fission_inner_loops)
    return program._replace(results=rewrite(results, optimize_node))


def optimize_for_triton(program: Program) -> Program:
    # Tensor cores accumulate a matmul in place, which a scale on its result would prevent.
    return optimize_program(program, excluded_passes=(defer_scales,))


def _writes_buffer(kernel: Kernel, buffer: Node) -> bool:
    writes = filter(is_write, find_all_accesses(kernel.effects))
    return any(access.buffer is buffer for access in writes)
