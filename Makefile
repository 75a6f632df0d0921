# Each target installs what it needs into $(VENV). For another Python:
#   make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
# For gpu-check: cuda12 if the driver is older than 580.
CUDA ?= cuda13
BIN := $(VENV)/bin

.PHONY: demo test notebooks reference lint bench gpu-check clean

demo: $(VENV)/has-package
	$(BIN)/python examples/demo.py figures

test: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8

# Outputs are not stored, and the files that the notebooks save are removed.
notebooks: $(VENV)/has-notebooks
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	TMPDIR=$$scratch $(BIN)/jupyter execute --timeout 600 notebooks/*.ipynb

reference: $(VENV)/has-package
	$(BIN)/python docs/make_reference.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/breadth.py
	$(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/precision.py
	OPENBLAS_NUM_THREADS=1 $(BIN)/python benchmarks/theory.py
	$(BIN)/python benchmarks/tuners.py 100

# CUDA's libraries take gigabytes, so they are installed only if there is a GPU.
gpu-check:
	@nvidia-smi -L || { echo 'gpu-check needs an NVIDIA GPU, and nvidia-smi finds none' >&2; exit 1; }
	$(MAKE) $(VENV)/has-$(CUDA)
	$(BIN)/python benchmarks/gpu_check.py

clean:
	rm -rf $(VENV) build *.egg-info

$(VENV)/has-package: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tts_jax needs Python 3.11 or later: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: $(VENV)/has-package
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
