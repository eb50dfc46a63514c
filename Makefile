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
# OpenMP workers that spin would take the cores from the other test processes.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(PYTHON) -m pytest $(if $(WORKERS),-n $(WORKERS) --dist loadfile)

.PHONY: demo test lint gpu

demo: $(BENCH_TOOLS)
	$(TILEWISE) check
	$(TILEWISE) bench --quick

test: lint
	$(PYTEST)

lint: $(DEV_TOOLS)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

gpu: $(DEV_TOOLS)
	$(TILEWISE) check --device cuda
	$(PYTEST)
	$(TILEWISE) bench --device cuda

# torch comes first, so that no extra pulls in another version of it.
.venv/has-%: pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet torch==2.13.0
	$(PYTHON) -m pip install --quiet --editable '.[$*]'
	touch $@
