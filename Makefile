PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
HUB := .venv-hub
COLAB := .venv-colab
SIMGPU := tests/simgpu/simgpu
# One more than the cores of a small machine, since tests also wait: for sleeps, servers and simulated kernels.
WORKERS ?= 3
PYTEST := $(BIN)/python -m pytest -q $(ARGS)
# The simulated GPU stands in for this build's CUDA 13 libraries.
TEST_TORCH := torch==2.14.1 torchvision==0.29.1
HAS_GPU := $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"
CAN_SIMULATE := [ "$$(uname -sm)" = "Linux x86_64" ] && command -v cc >/dev/null
# Runs a command on the real card if there is one, and else on the simulated one.
ON_GPU = $$($(HAS_GPU) || echo $(SIMGPU))
LAB := $(BIN)/jupyter lab --ip=127.0.0.1 $$([ "$$(id -u)" = 0 ] && echo --allow-root) $(ARGS) notebooks/quick-start.ipynb
CORE_TESTS := --ignore=tests/browser --ignore=tests/test_notebooks.py

export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: help demo demo-simulated install quick test test-frameworks test-places test-oldest test-newest lint format workloads accuracy what-ifs layers comparisons first-buttons forecasts card-profiles memory case-studies overhead gpu-check binder-check

help:  ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1: \2/p' Makefile

demo: $(VENV)/has-demo  ## open the quick start in JupyterLab
	$(LAB)

demo-simulated: $(VENV)/has-test  ## the same on the simulated GPU
	$(SIMGPU) $(LAB)

install: $(VENV)/has-test $(VENV)/has-lint $(HUB)/installed $(COLAB)/installed  ## install all that tests and linters need

quick: $(VENV)/has-test  ## run the tests that are neither slow nor for the GPU
	$(PYTEST) -m "not slow and not gpu and not frameworks" -n 2

# With a real card, its tests run one at a time, and the simulator takes only those that need its faults or counters.
# Status 5 is pytest's for a selection with no test.
test: $(VENV)/has-test $(HUB)/installed $(COLAB)/installed  ## run the tests; ARGS goes to pytest
	@status=0; run() { "$$@"; code=$$?; [ $$code = 0 ] || { [ $$code = 5 ] && [ -n "$(ARGS)" ]; } || status=1; }; \
	run $(PYTEST) -n $(WORKERS) -m "not gpu and not frameworks"; \
	simulated=gpu; \
	if $(HAS_GPU); then run $(PYTEST) -m "gpu and not simulator and not frameworks"; simulated=simulator; fi; \
	simulate=$$($(CAN_SIMULATE) && echo $(SIMGPU)); \
	run $$simulate $(PYTEST) -n $(WORKERS) -m "$$simulated and not frameworks"; \
	exit $$status

test-frameworks: $(VENV)/has-frameworks  ## the tests on fastai, Keras and other libraries too heavy for `make test`
	$(PYTEST) -m "frameworks and not gpu"
	$(ON_GPU) $(PYTEST) -m "frameworks and gpu"

test-places: $(VENV)/has-test  ## every rerun test in a confined process, without Landlock, and inside the kernel
	ALL_PLACES=1 $(PYTEST) -m "not gpu and not frameworks" -n $(WORKERS) tests/whatif

test-oldest: .venv-oldest/installed  ## the core tests on the oldest supported versions; needs micromamba
test-newest: .venv-newest/installed  ## the same on a recent Python
test-oldest test-newest: test-%:
	PATH=$(abspath .venv-$*/bin):$$PATH python -m pytest -q -m "not gpu and not frameworks" $(or $(ARGS),$(CORE_TESTS))

lint: $(VENV)/has-test $(VENV)/has-lint  ## ruff, mypy and the import contract
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-lint  ## format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

workloads: $(VENV)/has-test  ## hold the diagnosis against workloads whose cause is known
	$(ON_GPU) $(BIN)/python -m tests.workloads.check $(ARGS)

accuracy: $(VENV)/has-test  ## hold phases and utilization against loops of known timing
	$(ON_GPU) $(BIN)/python -m benchmarks.accuracy $(ARGS)

what-ifs: $(VENV)/has-test  ## hold what-ifs, predictions and Tune against changes made by hand
	$(ON_GPU) $(BIN)/python -m benchmarks.whatif $(ARGS)

comparisons: $(VENV)/has-test  ## count unchanged runs that are called faster or slower, and gains of 15 % that are seen
	$(ON_GPU) $(BIN)/python -m benchmarks.comparisons $(ARGS)

layers: $(VENV)/has-test  ## hold the times and counts by layer against known ones, and the predictions of amp and tf32
	$(ON_GPU) $(BIN)/python -m benchmarks.layers $(ARGS)

first-buttons: $(VENV)/has-test  ## press each workload's first button, paste its code, and hold both to their promises
	$(ON_GPU) $(BIN)/python -m benchmarks.first_buttons $(ARGS)

card-profiles: $(VENV)/has-test  ## hold the simulator's named cards against recordings of real ones, with ARGS=FOLDER
	$(BIN)/python tests/simgpu/simgpu $(BIN)/python -m benchmarks.card_profiles $(ARGS)

forecasts: $(VENV)/has-test  ## hold the forecast after a tenth of a run against the whole run
	$(ON_GPU) $(BIN)/python -m benchmarks.forecasts $(ARGS)

memory: $(VENV)/has-test  ## hold GPU memory by owner against known sizes, and time the report after a failure
	$(ON_GPU) $(BIN)/python -m benchmarks.memory_accuracy $(ARGS)

case-studies: $(VENV)/has-test  ## hold the notebooks to what their text says
	$(BIN)/python -m benchmarks.case_studies $(ARGS)

overhead: $(VENV)/has-test  ## measure what profiling costs, beside four other profilers
	$(BIN)/python -m benchmarks.overhead $(ARGS)

# It uses the main environment if there is one, and else the active Python.
gpu-check:  ## on a real card, test all that the simulator cannot; installs only if this Python lacks a need
	@$(PYTHON) -c "import cloudpickle, jinja2, pandas, psutil, pynvml, torch, wrapt" 2>/dev/null || $(MAKE) $(VENV)/has-test
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

binder-check:  ## follow Binder's steps in a clean environment, and run the notebooks there
	$(PYTHON) binder/check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-demo $(VENV)/has-test $(VENV)/has-lint $(VENV)/has-frameworks: $(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(if $(filter demo,$*),,$(TEST_TORCH)) -e ".[$*]"
	touch $@

# Only one pip at a time may change an environment.
$(VENV)/has-lint $(VENV)/has-frameworks: | $(VENV)/has-test

# A hub whose server knows nothing of nbgpudiag, Bokeh or ipywidgets. Without npm its tests skip.
$(HUB)/installed:
	if command -v npm >/dev/null; then \
		$(PYTHON) -m venv $(HUB) && \
		$(HUB)/bin/python -m pip install --no-compile jupyterhub jupyterlab jupyterlab_widgets && \
		npm install --global --prefix $(HUB) --no-fund --no-audit configurable-http-proxy && \
		touch $@; \
	fi

# The packages of Colab's kernel, which tests put in front of the main environment's.
COLAB_KERNEL := ipykernel ipython ipywidgets jupyter-client traitlets backcall decorator entrypoints ipython-genutils nest-asyncio pickleshare
$(COLAB)/installed: tests/colab.txt | $(VENV)/has-test
	rm -rf $(COLAB)
	$(BIN)/python -m pip install --quiet --no-deps --target $(COLAB)/site-packages -c tests/colab.txt $(COLAB_KERNEL)
	touch $@

# conda-forge has every Python, and CPU builds of PyTorch that are a tenth the size of PyPI's.
CONDA_oldest := python=3.10 "pytorch=2.3=cpu*" "torchvision=0.18=cpu*" "numpy<2"
CONDA_newest := python=3.14 "pytorch=*=cpu*" "torchvision=*=cpu*"
PIP_oldest := -c tests/oldest.txt
.venv-%/installed: tests/oldest.txt
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels -c conda-forge pip $(CONDA_$*)
	$(@D)/bin/python -m pip install $(PIP_$*) -e ".[test]"
	touch $@
