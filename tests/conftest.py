import gc
import os

import jax
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu

# Tracing makes millions of objects, and each full collection walks all of torch and JAX.
gc.set_threshold(100_000)
# Tests already fill the cores, so threads inside one only add work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
torch.set_num_threads(1)
# Tests patch the compiler, which the keys of the disk cache do not cover.
os.environ["HELION_PALLAS_CACHE_DIR"] = ""
# Triton reads this when it is first imported.
os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))

TARGETS = {
    "target": ["interpret", "xla"],
    # Late DMAs expose a missing wait as NaN, and early ones expose it as a race.
    "target_in_each_mode": ["interpret-on_wait", "interpret-eager", "xla"],
}
on_every_target = pytest.mark.parametrize(
    "target",
    ["xla", pytest.param("triton", marks=pytest.mark.triton), "interpret"],
    indirect=["target"],
)


def pytest_addoption(parser):
    parser.addoption("--triton", action="store_true", help="run every kernel test on Triton alone")
    parser.addoption("--thorough", action="store_true", help="also run the cases marked as slow")
    parser.addoption(
        "--every-function",
        action="store_true",
        help="also run the ci_only tests, and one case of each function whose cases are all slow",
    )
    parser.addoption("--update-golden", action="store_true", help="rewrite what tests generate")
    parser.addoption("--backend", action="append", help="run the whole conformance suite on this")
    parser.addoption("--seeds", metavar="FIRST:STOP", help="the seeds of the random kernels")


def pytest_configure(config):
    from tests.triton_interpreter import remove_interpreter_overheads

    remove_interpreter_overheads()
    # LLVM's optimisations take half of XLA's time to compile, and these arrays are tiny.
    jax.config.update("jax_disable_most_optimizations", not config.option.thorough)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not config.option.thorough)  # For children.


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    takes_triton = metafunc.config.option.triton and not test.get_closest_marker("jax")
    marks = test.iter_markers("parametrize")
    given = [name for mark in marks for name in mark.kwargs.get("indirect", ())]
    for name, targets in TARGETS.items():
        if name in metafunc.fixturenames and name not in given:
            parameters = (
                [pytest.param("triton", marks=pytest.mark.triton)] if takes_triton else targets
            )
            metafunc.parametrize(name, parameters, indirect=True)


def pytest_collection_modifyitems(config, items):
    selected = select_items(config, items)
    selected_set = set(selected)
    deselected = [item for item in items if item not in selected_set]
    items[:] = selected
    config.hook.pytest_deselected(items=deselected)
    if hasattr(config, "workeroutput"):
        config.workeroutput["deselected"] = [item.nodeid for item in deselected]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Add deselected cases to the summary under xdist, whose workers all deselect the same ones."""
    if node_ids := getattr(node, "workeroutput", {}).get("deselected"):
        node.config.pluginmanager.get_plugin("terminalreporter").stats["deselected"] = node_ids


def select_items(config, items):
    """Return the `items` that run under the options in `config`."""
    if config.option.triton:
        return [item for item in items if item.get_closest_marker("triton")]
    # A test that is selected by node id runs all its cases.
    if config.option.thorough or any("::" in path for path in config.args):
        return list(items)
    # A case that no target finds slow comes first, so that the targets can share its trace.
    ranked = sorted(items, key=lambda item: len(list(item.iter_markers("slow_on"))))
    selected_by_group = {}
    for item in ranked:
        if not is_slow(item):
            selected_by_group.setdefault(get_case_group(item), item)
    selected = set(selected_by_group.values())
    if not config.option.every_function:
        selected = {item for item in selected if not item.get_closest_marker("ci_only")}
    else:
        covered_functions = {item.function for item in selected}
        for item in sorted(ranked, key=estimate_relative_cost):
            if item.function not in covered_functions:
                covered_functions.add(item.function)
                selected.add(item)
    return [item for item in items if item in selected]


def estimate_relative_cost(item):
    """Return a sort key: cases with fewer `slow` markers come first, and the interpreter's last."""
    return len(list(item.iter_markers("slow"))), "interpret" in str(get_target(item))


def get_target(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return next((parameters[name] for name in TARGETS if name in parameters), None)


def get_case_group(item):
    """Return the key of the group of `item`. One case of each group runs by default."""
    return (item.function, get_target(item)) if item.get_closest_marker("one_case") else item


def is_slow(item):
    on_target = (get_target(item) in mark.args for mark in item.iter_markers("slow_on"))
    return bool(item.get_closest_marker("slow")) or any(on_target)


@pytest.fixture
def assert_golden(request):
    """Return a function that compares text with a file, which `--update-golden` first rewrites."""

    def compare_with_file(path, text):
        if request.config.option.update_golden:
            path.write_text(text, encoding="utf-8")
        expected = path.read_text(encoding="utf-8")
        assert text == expected, f"if the change is intended, --update-golden rewrites {path.name}"

    return compare_with_file


@pytest.fixture
def move_inputs_to_cuda(monkeypatch):
    """Run Triton kernels on the GPU, if there is one, while tests keep their tensors on the CPU."""
    from helion_pallas.runtime.triton_executable import TritonExecutable

    run = TritonExecutable.run_on_torch

    def run_on_cuda(self, arguments):
        floats = {
            name: x.cuda()
            for name, x in arguments.items()
            if isinstance(x, torch.Tensor) and x.is_floating_point()
        }
        results = [x.cpu() for x in run(self, {**arguments, **floats})]
        for name, position in self.program.updated.items():
            results[position] = arguments[name].copy_(results[position])
        return tuple(results)

    if torch.cuda.is_available():
        monkeypatch.setattr(TritonExecutable, "run_on_torch", run_on_cuda)


@pytest.fixture(autouse=True)
def check_semaphores_are_zero(capfd):
    """Fail on a non-zero semaphore, which the interpreter only prints but crashes a TPU."""
    yield
    pltpu.reset_tpu_interpret_mode_state()
    assert "non-zero count" not in capfd.readouterr().out


@pytest.fixture
def target_in_each_mode(request, move_inputs_to_cuda):
    yield from enable_race_detection(*request.param.split("-"))


@pytest.fixture
def target(request, move_inputs_to_cuda):
    yield from enable_race_detection(request.param)


def enable_race_detection(target, dma_mode="on_wait"):
    strict = pltpu.InterpretParams(detect_races=True, dma_execution_mode=dma_mode)
    # The interpreter's time is spent compiling its callbacks, which no optimisation speeds up.
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", was_disabled or target == "interpret")
    with pltpu.force_tpu_interpret_mode(strict):
        yield target
    jax.config.update("jax_disable_most_optimizations", was_disabled)
