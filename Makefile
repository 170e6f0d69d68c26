# `make PYTHON=/path/to/python TARGET` selects the interpreter of a new environment.
PLUGINS := $(wildcard plugins/*/pyproject.toml)
BIN := .venv/bin
READY := .venv/.installed
DEMO_READY := .venv-demo/.installed
SUPPORTED_VERSIONS := 3.14 3.15
# The tests need onnxruntime, which has no build for 3.15.
DEVELOPMENT_VERSION := $(shell cat .python-version)

# $(call create_venv,DIRECTORY,VERSIONS) keeps an existing environment of one of those versions.
create_venv = PYTHON=$(1)/bin/python scripts/find_python.sh $(2) >/dev/null 2>&1 \
	|| { python=$$(scripts/find_python.sh $(2)) && "$$python" -m venv --clear $(1); }

.PHONY: demo test lint check-install install

demo: $(DEMO_READY)
	.venv-demo/bin/zoo demo

# Tiny networks gain nothing from threads, so each core takes files of its own.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install:
	python=$$(scripts/find_python.sh $(SUPPORTED_VERSIONS)) && "$$python" scripts/check_install.py

install: $(READY)

$(DEMO_READY): pyproject.toml plugins/diffbts/pyproject.toml
	@$(call create_venv,.venv-demo,$(SUPPORTED_VERSIONS))
	.venv-demo/bin/python -m pip install -e . -e plugins/diffbts
	touch $@

$(READY): pyproject.toml $(PLUGINS) .python-version
	@$(call create_venv,.venv,$(DEVELOPMENT_VERSION))
	$(BIN)/python -m pip install -e '.[dev]' $(foreach plugin,$(dir $(PLUGINS)),-e '$(plugin:/=)[test]')
	touch $@
