"""Mutants of automatic differentiation. Each makes a gradient incorrect, or its schedule worse."""

from tools.mutants.mutant import Mutant

_RULES = "gradients/test_rules.py"
_LOOPS = "gradients/test_loops.py"
_PIPELINED = f"{_LOOPS}::test_the_launches_of_attention_are_pipelined_and_skip_blocks"
_MATMUL_COUNTS = f"{_LOOPS}::test_only_the_requested_gradients_are_computed"


def _get_loop_test(name: str) -> str:
    return f"{_LOOPS}::test_gradients_match_the_reference[xla-{name}]"


def _create_mutant(file: str, fault: str, old: str, new: str, test: str) -> Mutant:
    return Mutant(f"transforms/autodiff/{file}.py", fault, old, new, test)


AUTODIFF = [
    _create_mutant(
        "activity",
        "follows no gradient through a loop's yields",
        "yield from zip(node.yields, node.iter_args, strict=True)",
        "pass",
        _get_loop_test("shared_ranges"),
    ),
    _create_mutant(
        "analysis",
        "only reads the cotangent of an array that is updated in place",
        "        return ordered\n",
        "        return []\n",
        _get_loop_test("update"),
    ),
    _create_mutant(
        "cotangents",
        "masks by multiplying",
        'apply("where", mask, build.cast_value(value, DType.FLOAT32), 0.0)',
        'apply("multiply", mask, build.cast_value(value, DType.FLOAT32))',
        f"{_RULES}::test_a_masked_nan_reaches_no_gradient",
    ),
    _create_mutant(
        "host",
        "pads a strided slice on the wrong side",
        "_pad_with_zeros(value, axis + 1, 0, span.step - 1)",
        "_pad_with_zeros(value, axis + 1, span.step - 1, 0)",
        f"{_RULES}::test_host_operations_have_the_gradients_of_torch",
    ),
    _create_mutant(
        "interchange",
        "does not sum over the heads of a group",
        "    _split_grouped_heads(group)\n",
        "",
        _PIPELINED,
    ),
    _create_mutant(
        "inverted_index",
        "drops the last entry of each tile with one key",
        'apply("add", begin, loop.index.fixed_size)',
        'apply("add", begin, loop.index.fixed_size - 1)',
        "gradients/test_inverted_index.py::test_gradients_match_the_reference[jagged chunks]",
    ),
    _create_mutant(
        "launches",
        "overwrites a gradient that several iterations add to",
        "len(accumulations) == 1 and analysis.ownership.is_injective(site)",
        "len(accumulations) == 1",
        _get_loop_test("shared_ranges"),
    ),
    _create_mutant(
        "normalize",
        "keeps a key loop that ends at the query tile",
        "simplify(widen_loop_bounds(kernel))",
        "kernel",
        _PIPELINED,
    ),
    _create_mutant(
        "ownership",
        "takes any ranges of rows to be disjoint",
        "return gap.keys() <= {ONE} and gap.get(ONE, 0) >= 0",
        "return True",
        _get_loop_test("shared_ranges"),
    ),
    _create_mutant(
        "program",
        "does not use the residuals of the forward",
        "self._residuals if has_residuals else ()",
        "()",
        _MATMUL_COUNTS,
    ),
    _create_mutant(
        "reductions",
        "does not rescale the initial value of a softmax sum",
        'apply("multiply", init, factor)',
        "init",
        _get_loop_test("softmax_state"),
    ),
    _create_mutant(
        "residuals",
        "saves no loop result",
        "return loop.condition is None and any(",
        "return False and any(",
        _MATMUL_COUNTS,
    ),
    _create_mutant(
        "reverse",
        "keeps the cotangent of an overwritten value",
        "if atomic is None:",
        "if False:",
        _get_loop_test("update"),
    ),
    _create_mutant(
        "rules",
        "gives each operand of a tie the whole cotangent",
        "is_tie, 0.5, 1.0",
        "is_tie, 1.0, 1.0",
        f"{_RULES}::test_device_operation_has_the_gradient_of_torch[kinks]",
    ),
    _create_mutant(
        "scans",
        "runs the backward of a scan in forward order",
        'apply("subtract", apply("subtract", iterations.count, 1), get_grid_index(steps))',
        "get_grid_index(steps)",
        _get_loop_test("scan"),
    ),
    _create_mutant(
        "scatter_add",
        "overwrites the rows that a gather reads twice",
        'access.mask, value, "add")',
        "access.mask, value)",
        _get_loop_test("large_table"),
    ),
    _create_mutant(
        "scopes",
        "drops the state that other loop-carried values depend on",
        "used = required.union(*(loop.yields[i].free for i in positions))",
        "used = required",
        _get_loop_test("attend_with_normalized_state"),
    ),
    _create_mutant(
        "scratch",
        "lets adjacent sequences share a checkpoint",
        'apply("add", first_chunk, extra_slots)',
        "first_chunk",
        _get_loop_test("scan"),
    ),
    _create_mutant(
        "shift_invariance",
        "takes every store to be invariant",
        "all(body[x].is_invariant for x in loop.effects)",
        "True",
        _get_loop_test("softmax_state"),
    ),
    _create_mutant(
        "sites",
        "loses the loops that enclose an access",
        "list_sites(node.body, (*nest, node))",
        "list_sites(node.body, nest)",
        _MATMUL_COUNTS,
    ),
    _create_mutant(
        "tiling_checks",
        "accepts a stored reduction over one tile",
        "node.value in partial_values and",
        "False and",
        f"{_LOOPS}::test_a_missing_derivative_is_reported_at_its_line_by_the_backward_pass",
    ),
    _create_mutant(
        "transpose",
        "recomputes the scores for a fused gradient",
        "node.replace(lhs=Permute(transpose_value(lhs), (1, 0)))",
        "node",
        _MATMUL_COUNTS,
    ),
]
