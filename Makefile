PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
HEAVY := $(CURDIR)/.venv/integrations
VERSIONS := tests/integrations/versions
# $(call tests,swap plan) gives the files test_swap.py and test_plan.py, whichever folders they are in.
tests = $(foreach name,$(1),$(or $(wildcard tests/*/test_$(name).py),$(error There is no test_$(name).py)))

.PHONY: test test-slow test-quick test-integrations test-versions test-simulated test-cuda test-oldest demo bench gpu lint docs notebooks

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m "not slow" $(ARGS)

# Several ranks, the manual's examples, the notebooks, and whatever else takes long.
test-slow: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

# The core, the view, and what earlier releases saved.
test-quick: .venv/dev
	$(BIN)/pytest --numprocesses 2 $(addprefix tests/,core store trees update view project/test_released.py) $(ARGS)

# Heavy third parties, kept apart so that `make test` never sees them. DeepSpeed needs g++.
test-integrations: .venv/integrations/installed
	PYTHONPATH="$(HEAVY)" PATH="$(HEAVY)/bin:$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest tests/integrations $(ARGS)
	$(MAKE) test-versions

# The callbacks and the stand-in for diffusers, on each set of older packages, two sets at a time.
test-versions: .venv/dev
	$(MAKE) --jobs 2 $(addprefix test-versions-,lower-bounds middle lightning-1)

test-versions-%: TESTS = $(call tests,lightning huggingface callbacks_choosing compat_emamodel) \
	-k "not pytorch_lightning and not layers_that_act"
test-versions-lightning-1: TESTS = tests/callbacks/test_lightning.py -k pytorch_lightning
# The plugins of the newer packages would not load. transformers 4.46 cannot resume under torch's `weights_only`.
test-versions-%: .venv/versions/%/installed
	PYTHONPATH="$(CURDIR)/$(<D)" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 OMP_NUM_THREADS=1 \
		$(BIN)/pytest --quiet --disable-warnings $(TESTS) $(ARGS)

test-simulated: .venv/dev
	$(BIN)/pytest --numprocesses 2 tests/simulated $(ARGS)

test-cuda: .venv/dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA device')"
	$(BIN)/pytest tests/devices/test_cuda.py $(ARGS)

CORE := counters numbers schedules ema tree plan swap checkpoint properties
VIEW := view view_boundary view_buffers view_closures view_as_a_copy export
FILES := trust snapshot_folders
EXTRAS := jax functional posthoc
OLDEST := $(call tests,$(CORE) $(VIEW) $(FILES) $(EXTRAS) dtensor guard kernels overlap torch_private)

# The lower bounds of pyproject.toml. Needs Python 3.10 or 3.11, as in PYTHON=python3.10.
test-oldest:
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/pip install --quiet --upgrade pip
	.venv/oldest/bin/pip install --quiet --requirement $(VERSIONS)/oldest-torch.txt
	.venv/oldest/bin/pip install --quiet --no-deps timm==1.0.32
	.venv/oldest/bin/python -m pytest $(OLDEST) $(ARGS)

demo: .venv/demo
	$(BIN)/python notebooks/demo.py

# make bench ARGS="update memory" picks tables. make bench CUDA=1 runs the GPU ones.
bench: .venv/dev
	$(BIN)/python benchmarks/$(if $(CUDA),gpu.py --no-tests,run.py) $(ARGS)

# The CUDA tests and then the GPU benchmarks, in whatever environment $(PYTHON) has.
gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site, in site/. Any warning, such as a dead link, is an error.
docs: .venv/dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Refresh the outputs that are stored in the notebooks.
notebooks: .venv/dev
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb
	$(BIN)/python notebooks/strip.py notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[fast,plot]" scikit-learn
	touch $@

.venv/integrations/installed: $(wildcard tests/integrations/requirements-*.txt) | .venv/dev
	rm -rf "$(HEAVY)"
	$(PIP) --no-deps --target "$(HEAVY)" $(addprefix --requirement ,$^)
	touch $@

.PRECIOUS: .venv/versions/%/installed
.venv/versions/%/installed: $(VERSIONS)/%.txt | .venv/dev
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	touch $@

.venv/dev: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/python
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps timm
	touch $@ .venv/demo
