# The first Python on PATH that is new enough, unless PYTHON names one.
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SOURCES := $(shell find src/cbmflow flows tasks -type f -not -path '*/__pycache__/*')
BENCH_DATA ?= ../shared/data
BENCH ?= truth untouched backgrounds commands answers judge review accuracy rules leads layer solver embedding scale gpu lime_speed faults gate small_gate intervals rare_classes copies near_duplicates serving growth inspection cluster watermark suggestions exported
CONSTRAINTS ?= constraints.txt
# A $ in an address is no variable.
ifneq (,$(findstring ://,$(value DATA)))
override DATA := $(value DATA)
endif
export DATA WORKSPACE

.PHONY: run test test-oldest lint docs bench install constraints

# Each DATA gets a workspace of its own under workspaces/, which git ignores.
# The name of one is hashed with a private salt if the address has a query or a password, so that it tells nothing of them.
run: $(INSTALLED)
	@plain=$${DATA%%\?*}; \
	case $$DATA in \
	*://*[?@]*) \
		mkdir -p workspaces; plain=$${plain##*@}; \
		test -s workspaces/.salt || (umask 077; od -An -N16 -tx1 /dev/urandom > workspaces/.salt); \
		mark=$$(printf %s "$$DATA" | cat workspaces/.salt - | git hash-object --stdin | cut -c1-12);; \
	*) mark=$$( (cd -- "$$DATA" 2>/dev/null && pwd || echo "$$plain") | cksum | cut -c1-6);; \
	esac; \
	name=$${DATA:+$$(basename -- "$$plain")-$$mark}; \
	$(BIN)/cbmflow run -w "$${WORKSPACE:-workspaces/$${name:-sample}}" $${DATA:+-- "$$DATA"}

# Threads that spin while they wait would take the other worker's core.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist load --maxschedchunk 1

# The same tests, with each dependency at the lower bound that pyproject.toml gives it.
test-oldest:
	@mkdir -p build
	sed -n '/^dependencies/,/^]/s/^ *"\([^[>]*\)[^>]*>=\([^,"]*\).*/\1==\2/p' pyproject.toml > build/oldest.txt
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=build/oldest.txt

# Pins what is installed. To move the pins: rm -r .venv && make test constraints CONSTRAINTS=
constraints: $(INSTALLED)
	{ echo "# A set that passes the tests on Linux with Python 3.11. Written by: make constraints"; \
	$(BIN)/pip list --format freeze --exclude cbmflow --exclude pip | sed 's/+.*//'; } > constraints.txt

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p cbmflow
	$(BIN)/lint-imports

bench: $(INSTALLED)
	@for name in $(BENCH); do echo "== $$name"; $(BIN)/python -u benchmarks/$$name.py "$(BENCH_DATA)" || exit; done

install: $(INSTALLED)

# A strict editable install links each file, so that mypy can follow flows/ and tasks/ into the package.
$(INSTALLED): pyproject.toml $(CONSTRAINTS) $(SOURCES)
	@test -n "$(PYTHON)" || { echo "cbmflow needs Python 3.11 or newer. Install it, or set PYTHON." >&2; exit 2; }
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing cbmflow into $(VENV). The first time takes a few minutes." >&2
	@$(BIN)/pip install --quiet $(PIP_FLAGS) $(CONSTRAINTS:%=--constraint %) --editable '.[dev]' --config-settings editable_mode=strict
	@touch $@
