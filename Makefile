# Each target creates what it needs in .venv.
PYTHON ?= python3
VENV := .venv
INSTALL := $(PYTHON) .ci/install $(VENV)

# `make test-cuda` has an environment of about 6 GB for each version of torch.
TORCH ?= 2.14.1
CUDA_VENV := $(VENV)/cuda-$(TORCH)

# Short CPU tests that lean on zfx/torch_private.py.
PRIVATE_TESTS := tests/zfx/test_foreign_kernels.py tests/zfx/test_idioms.py tests/zfx/access/test_references.py

# Installing also builds the CPU kernel, so a change to its sources calls for a new install.
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard csrc/*.cpp csrc/*.h)

# Tests start many interpreters, and each would otherwise compile zfx anew.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: demo test test-cuda lint docs

demo: $(VENV)/.installed
	@$(VENV)/bin/zfx demo $(ARGS)

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-cuda: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python -m tests.cuda.stub -m pytest --numprocesses 2 --dist worksteal tests/cuda $(ARGS)
	CUDA_VISIBLE_DEVICES= $(CUDA_VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal $(PRIVATE_TESTS) $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	.ci/typecheck

docs: $(VENV)/.installed-dev
	$(VENV)/bin/python docs/generate.py
	$(VENV)/bin/python -m mkdocs build --strict

$(VENV)/.installed: $(INSTALL_INPUTS)
	@$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: $(INSTALL_INPUTS)
	@$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.installed

$(CUDA_VENV)/.installed: $(INSTALL_INPUTS)
	@$(PYTHON) .ci/install $(CUDA_VENV) '.[test-cuda]' $(TORCH)
	@touch $@
