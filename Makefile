# Each target works alone on a fresh clone. Pass options as in: make run ARGS="--ops sinh"
PYTHON ?= python3
VENV ?= .venv
# The findings that the tests expect are this release's.
TORCH ?= torch==2.13.0
# By file, since the tests of one may share a campaign or a cluster.
PARALLEL ?= --numprocesses 2 --dist loadfile

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test test-slow lint gpu-check bytecode

run: $(INSTALLED)
	$(BIN)/ulpfuzz run --exit-zero $(ARGS)

test: bytecode
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

test-slow: bytecode $(INSTALLED)-slow
	$(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the source.
bytecode: $(INSTALLED)
	$(BIN)/python -m compileall -q fuzzer cluster refs

# With the Python on the PATH, since the environment here has torch's CPU build.
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p fuzzer
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" --editable ".[dev]"
	touch $@

$(INSTALLED)-slow: $(INSTALLED)
	$(BIN)/pip install "$(TORCH)" --editable ".[dev-slow]"
	touch $@
