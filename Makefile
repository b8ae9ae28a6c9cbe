# Each target creates what it needs in .venv.
PYTHON ?= python3
VENV := .venv
INSTALL := $(PYTHON) .ci/install $(VENV)

# Installing also builds the CPU kernel, so a change to its sources calls for a new install.
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard csrc/*.cpp csrc/*.h)

# Tests start many interpreters, and each would otherwise compile zfx anew.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: demo test lint

demo: $(VENV)/.installed
	@$(VENV)/bin/zfx demo $(ARGS)

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	.ci/typecheck

$(VENV)/.installed: $(INSTALL_INPUTS)
	@$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: $(INSTALL_INPUTS)
	@$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.installed
