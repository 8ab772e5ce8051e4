PYTHON ?= python3
BIN := .venv/bin
PINS := requirements-dev.txt
# Only what is imported is compiled, and then kept: the tests start hundreds of processes.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu wheels lint benchmark gate scale guard rescue speed

demo: .venv/.runs
	$(BIN)/stabsearch demo

test: .venv/.develops
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/.develops
	$(BIN)/pytest -n 2 --dist loadfile -m slow

# In the environment that has your torch, and nothing is installed: see docs/machines.md.
test-gpu:
	TEST_DEVICE=cuda $(PYTHON) -m pytest tests/gpu

# For a GPU node with no network, whichever Python runs this: see docs/machines.md.
wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest wheels \
		--python-version 3.12 --implementation cp --abi cp312 \
		$(foreach tag,2014 _2_17 _2_28,--platform manylinux$(tag)_x86_64) \
		--requirement requirements-wheels.txt

lint: .venv/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.develops
	$(BIN)/python experiments/benchmark/run.py
	$(BIN)/python experiments/benchmark/changes.py

gate: .venv/.develops
	$(BIN)/python experiments/gate/run.py --held-out $(if $(TABLES),--tables $(TABLES))

scale: .venv/.develops
	$(BIN)/python experiments/scale/run.py

guard: .venv/.develops
	$(BIN)/python experiments/guard/detection.py
	$(BIN)/python experiments/guard/recovery.py

rescue: .venv/.develops
	$(BIN)/python experiments/rescue/run.py --held-out --cache "$$(mktemp -d)"

speed: .venv/.develops
	for script in experiments/speed/*.py; do $(BIN)/python $$script || exit; done

# torch goes first: left to another package, pip may pick a build of several GB.
.venv/.runs: pyproject.toml $(PINS)
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint $(PINS) torch
	$(INSTALL) --constraint $(PINS) --editable .
	touch $@

.venv/.develops: .venv/.runs
	$(INSTALL) --requirement $(PINS)
	touch $@
