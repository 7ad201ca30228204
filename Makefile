# Bytewax has no wheels beyond Python 3.12. uv finds or downloads that version, whichever Python is installed.
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
VENV_VERSION := $(shell $(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)

# Without uv on the PATH, $(PYTHON) installs it into .uv. Any version of Python can do that.
PYTHON ?= $(firstword $(foreach name,python3 python3.15 python,$(if $(shell command -v $(name)),$(name))) python3)
LOCAL_UV := $(if $(shell uv --version 2>/dev/null),,.uv/bin/uv)
UV := $(or $(LOCAL_UV),uv)

LOCK := $(UV) pip compile --upgrade --quiet --universal --python-version $(PYTHON_VERSION) \
	--no-header --no-annotate pyproject.toml
SEED ?= 0

.PHONY: demo test test-integration faults check-infra lint bench generate lock

demo: .venv/requirements.txt
	@$(BIN)/afterword demo

# These tests are CPU-bound: one worker for each core, up to 8.
test: .venv/requirements-dev.txt
	@$(BIN)/python -m compileall -q dataflow
	$(BIN)/pytest -n auto --maxprocesses 8 -m "not integration" --ignore tests/infra

# These tests mostly wait for watermarks and ack deadlines, so workers outnumber a small machine's cores.
test-integration: .venv/requirements-dev.txt
	@$(BIN)/python -m compileall -q dataflow
	$(BIN)/pytest -n 6 -m integration --ignore tests/infra

faults: .venv/requirements-dev.txt
	$(BIN)/pytest -n 4 tests/test_faults.py tests/cli/test_run.py tests/simulation --long --seed $(SEED)

check-infra: .venv/requirements-dev.txt .tools/installed
	$(BIN)/pytest -n 2 tests/infra

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/requirements-dev.txt
	$(BIN)/python -m benchmarks --seed $(SEED)

generate: .venv/requirements-dev.txt
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=dataflow --pyi_out=dataflow \
		protos/afterword/ingestion/trace_event.proto
	$(BIN)/python -m docs.tables
	$(BIN)/python -m infra.bigquery.schemas

# The dev set is resolved first: google-adk caps OpenTelemetry, and the image must use the tested versions.
lock: | $(LOCAL_UV)
	$(LOCK) --extra dev -o requirements-dev.txt
	$(LOCK) -c requirements-dev.txt -o requirements.txt

# A copy of the requirements file in .venv records that it is installed.
# uv compiles no bytecode by default, so with PYTHONDONTWRITEBYTECODE every process would compile its imports.
.venv/%.txt: %.txt pyproject.toml .venv/pyvenv.cfg | $(LOCAL_UV)
	@echo "Installing $< into .venv"
	@$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --requirement $< --editable .
	@cp $< $@

# Recreate .venv if its interpreter is missing or has another version. uv clears it only once it has the new one.
ifneq ($(VENV_VERSION),$(PYTHON_VERSION))
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg: | $(LOCAL_UV)
	@echo "Creating .venv with Python $(PYTHON_VERSION)$(if $(VENV_VERSION), to replace one with Python $(VENV_VERSION))"
	@$(UV) venv --quiet --clear --no-project --python $(PYTHON_VERSION) .venv || { \
		echo "uv could not create .venv with Python $(PYTHON_VERSION), which Bytewax requires. If the download" \
			"failed, put python$(PYTHON_VERSION) on the PATH or set UV_PYTHON_INSTALL_MIRROR, and run make again." >&2; \
		exit 1; }

# Runs outside the checkout, where pyenv would obey .python-version and refuse to start another version.
.uv/bin/uv:
	@echo "Installing uv into .uv"
	@(cd / && "$(PYTHON)" -m venv --clear "$(CURDIR)/.uv") && .uv/bin/python -m pip install --quiet uv || { \
		echo "$(PYTHON) could not install uv. Put uv on the PATH (https://docs.astral.sh/uv/), or set PYTHON" \
			"to an interpreter that has the venv module, and run make again." >&2; \
		exit 1; }

.tools/installed: infra/install-tools.sh
	$< .tools
	@touch $@
