BIN := .venv/bin
TOOLS := $(or $(LAB_TOOLS),$(HOME)/.cache/streamsrv-lab)
PYTHON ?= python3
BUNDLED = pyproject.toml $(shell find streamsrv protocols certs deploy/bundle -type f ! -name '*.pyc')

.PHONY: run quick test test-all vm-test bundle lock lint bench soak fuzz always

run: .venv/installed
	@command -v kubectl > /dev/null || { \
	  tests/lab/tools kubectl > /dev/null 2>&1; \
	  if [ -x "$(TOOLS)/bin/kubectl" ]; then \
	    echo 'kubectl is installed. To find it: export PATH="$(TOOLS)/bin:$$PATH"'; \
	  else \
	    echo 'You will need kubectl: https://kubernetes.io/docs/tasks/tools/'; \
	  fi; }
	$(BIN)/streamsrv serve $(ARGS)

quick: .venv/installed-dev
	$(MAKE) --no-print-directory lint
	tests/run --quick $(ARGS)

test: .venv/installed-dev
	tests/run $(ARGS)

test-all: .venv/installed-dev
	FULL_SIZE=1 tests/run $(ARGS)
	tests/lab/lab with $(BIN)/python -m tests.differential --programs 2000
	tests/lab/lab with $(BIN)/python -m tests.differential --programs 500 --pod gvisor
	LAB_STACK=old FULL_SIZE=1 tests/run $(ARGS)
	$(MAKE) --no-print-directory vm-test ARGS=--namespaces

vm-test: | $(BIN)/pip
	tests/vm/run $(ARGS)

bundle: build/bundle-is-current

build/bundle-is-current: $(BUNDLED) $(if $(wildcard dist/*-linux-*.tar.gz),,always) | $(BIN)/pip
	deploy/bundle/build
	@mkdir -p build && touch $@

lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --generate-hashes --no-annotate --custom-compile-command 'make lock' \
	  --python-version 3.13 --python-platform x86_64-manylinux_2_28 -o deploy/bundle/requirements.txt pyproject.toml

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	tests/lab/lab with env OPENSSL_CONF=$(CURDIR)/bench/openssl.cnf $(BIN)/python -m bench $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m bench.soak $(ARGS)
	$(BIN)/python -m bench.soakjobs $(JOBS_ARGS)
	tests/lab/lab with $(BIN)/python -m bench.soakpods $(PODS_ARGS)
	tests/lab/lab with $(BIN)/python -m bench.chaos $(CHAOS_ARGS)

fuzz: .venv/installed-dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m fuzz $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev,interop]'
	@touch $@ .venv/installed
