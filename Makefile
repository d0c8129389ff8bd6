PYTHON ?= python3
VENV ?= .venv

.PHONY: docs quickstart test test-system lint tables card

quickstart: $(VENV)/installed
	$(VENV)/bin/python train.py quickstart

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile --quick-compile -m "not (compiler or peer or slow or system)" --ignore tests/parallel

test-system: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile --quick-compile -m "system and not (compiler or peer or slow)"
	JAX_NUM_CPU_DEVICES=8 $(VENV)/bin/python -m pytest -n 2 --quick-compile -m "not slow" tests/parallel

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Rewrites the list of public names and the manual's support tables from the code.
tables: $(VENV)/installed-dev
	$(VENV)/bin/python -m tests.test_surface
	$(VENV)/bin/python -m tests.kernels.test_support

# With the Python at hand, which has the card's build of jax: this installs nothing.
card:
	$(PYTHON) -m benchmarks.card $(STAGES) $(if $(BOOKS),--books '$(BOOKS)') $(if $(MODEL),--model '$(MODEL)') $(FLAGS)

docs: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable '.[docs]'
	$(VENV)/bin/mkdocs build --strict

$(VENV)/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pe_jax needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@
