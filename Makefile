PYTHON := .venv/bin/python
PYTEST := $(PYTHON) -m pytest -n auto --dist worksteal
UV := $(shell command -v uv || echo .venv-uv/bin/uv)

.PHONY: run test test-all setup bench tpu-check gpu-check mosaic lint format

run: setup
	$(PYTHON) -m benchmarks.gdpa_counts --demo

test: setup .venv-mosaic/.ready
	$(PYTEST) $(TEST_FLAGS)

test-all: setup .venv-mosaic/.ready
	$(PYTEST) --thorough -m "not triton"
	$(PYTEST) --thorough --triton
	$(PYTHON) -m tools.mosaic
	$(PYTHON) -m tools.mutants

setup: .venv/.ready

bench: setup
	$(PYTHON) -m benchmarks.gdpa_counts
	$(PYTHON) -m benchmarks.mask_counts
	$(PYTHON) -m benchmarks.ladder_counts
	$(PYTHON) -m benchmarks.calibration
	$(PYTHON) -m benchmarks.modelled_speed
	$(PYTHON) -m benchmarks.workload_speed
	$(PYTHON) -m benchmarks.tuning_gap
	$(PYTHON) -m benchmarks.serving_speed
	$(PYTHON) -m benchmarks.cpu_speed
	$(PYTHON) -m benchmarks.serving_cpu_speed
	$(PYTHON) -m benchmarks.public_functions
	$(PYTHON) -m benchmarks.compile_time
	$(PYTHON) -m benchmarks.host_time
	$(PYTHON) -m benchmarks.gpu_resources
	$(PYTHON) -m benchmarks.gpu_speed

tpu-check: setup
	$(PYTHON) -m benchmarks.tpu_check

gpu-check: setup
	$(PYTHON) -m benchmarks.gpu_check

mosaic: setup .venv-mosaic/.ready
	$(PYTHON) -m tools.mosaic $(MOSAIC_FLAGS)

lint: setup
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

format: setup
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format

# Without bytecode, importing Helion takes three times as long. Tokamax is a baseline in the
# benchmarks; its kernels need none of the sixty packages that it asks for. JAX's CUDA plugin lowers
# Triton kernels without its PJRT package, which crashes on a machine that has no NVIDIA driver.
.venv/.ready: setup.cfg constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode -c constraints.txt -e '.[dev]'
	$(UV) pip install --quiet --python .venv --no-deps -c constraints.txt tokamax \
	    'jax-cuda13-plugin; sys_platform == "linux"'
	touch $@

# The last jaxlib that ships Mosaic's layout passes, on the last Python it was built for.
.venv-mosaic/.ready: | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.14 .venv-mosaic
	$(UV) pip install --quiet --python .venv-mosaic --compile-bytecode jaxlib==0.8.1
	touch $@

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
