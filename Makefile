# Every target sets up .venv first. To use an environment that exists, with no download, name its
# interpreter: make gpu PYTHON=python3

ifeq ($(origin PYTHON), command line)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
BENCH_TOOLS := .venv/has-bench
DEV_TOOLS := .venv/has-dev
endif

TILEWISE := $(PYTHON) -m tilewise.cli
WORKERS := 2
# A worker takes whole files, whose tests share their compiled kernels. WORKERS= needs no xdist.
# The threads of OpenMP and of NumPy's BLAS spin when idle, which takes the cores from the other tests.
NO_SPINNING := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1
PYTEST := $(NO_SPINNING) $(PYTHON) -m pytest $(if $(WORKERS),-n $(WORKERS) --dist loadfile)

.PHONY: demo test pytest lint gpu recipes torch-versions emulated emulated-arm emulated-x86 emulated-windows

demo: $(BENCH_TOOLS)
	$(TILEWISE) check
	$(TILEWISE) bench --quick

# mypy uses one core, so it runs beside the tests.
test: $(DEV_TOOLS)
	$(MAKE) --jobs=2 lint pytest

pytest: $(DEV_TOOLS)
	$(PYTEST)

lint: $(DEV_TOOLS)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

gpu: $(DEV_TOOLS)
	$(TILEWISE) check --device cuda
	$(PYTEST)
	$(TILEWISE) bench --device cuda

# The programs of docs/recipes.md that need other packages or download a model, so CI does not run
# them. They use the built package, in an environment of its own.
RECIPES := build/recipes

recipes:
	test -x $(RECIPES)/bin/python || python3 -m venv $(RECIPES)
	$(RECIPES)/bin/python -m pip install --quiet torch==2.13.0
	$(RECIPES)/bin/python -m pip install --quiet '.[jax]' pytest $$(sed -n 's/^pip install //p' docs/recipes.md)
	$(RECIPES)/bin/python -m pytest --noconftest -m recipes tests/test_recipes.py

# The torch tests on the oldest, the pinned and the newest torch, each installed with the gpu extra
# in an environment of its own. That takes several gigabytes a version, so CI does not run it.
TORCH_VERSIONS := 2.11.0 2.13.0 2.14.1
TORCH_VENVS := build

torch-versions: $(TORCH_VERSIONS:%=torch-%)

torch-%:
	test -x $(TORCH_VENVS)/$@/bin/python || python3 -m venv $(TORCH_VENVS)/$@
	$(TORCH_VENVS)/$@/bin/python -m pip install --quiet torch==$* '.[gpu]' pytest onnxruntime onnxscript
	$(TORCH_VENVS)/$@/bin/python -m pip check
	$(TORCH_VENVS)/$@/bin/python -m pytest tests/torch tests/arrays/test_torch_*.py

# The code for other CPUs and systems, in emulators. It is slow, so CI does not run it.
emulated: emulated-arm emulated-x86 emulated-windows

# This needs micromamba, and Debian 13's qemu-user and binutils-aarch64-linux-gnu. Debian 12's
# QEMU 7.2 has no Neoverse V1.
emulated-arm: $(DEV_TOOLS)
	$(PYTHON) -m pytest tests/emulated/kernels.py -k arm-
	tests/emulated/arm.sh $(PYTHON) build/arm

# This needs Bochs 3.0: Debian 13's bochs and bochs-term, and binutils-x86-64-linux-gnu.
emulated-x86: $(DEV_TOOLS)
	$(PYTHON) -m pytest tests/emulated/tiles.py tests/emulated/kernels.py -k x86-

# This needs micromamba and wine.
emulated-windows: $(DEV_TOOLS)
	tests/emulated/windows.sh $(PYTHON) build/windows

# torch comes first, so that no extra pulls in another version of it.
.venv/has-%: pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet torch==2.13.0
	$(PYTHON) -m pip install --quiet --editable '.[$*]'
	touch $@
