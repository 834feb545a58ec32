PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DATA ?= ../shared/data
BENCH_FLAGS ?=

.PHONY: setup demo test test-real test-lowest test-installs lint docs bench bench-quick results soak constraints

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python examples/dpo_demo.py

test: setup
	$(BIN)/pytest --numprocesses 2

test-real: setup
	$(BIN)/pytest -m real -s

test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install $$(.ci/lowest-versions | grep -E '^(torch|transformers)=') --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses 2

test-installs: setup
	.ci/installs

docs: setup
	$(BIN)/python docs/generate.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python benchmarks/against_trl.py $(DATA) $(BENCH_FLAGS)

bench-quick: setup
	$(BIN)/python benchmarks/against_trl.py $(DATA) --workloads short-pairs --repeats 1 $(BENCH_FLAGS)

results: setup
	$(BIN)/python benchmarks/gradient_error.py
	$(BIN)/python benchmarks/loss_curves.py $(DATA)
	$(BIN)/python benchmarks/banking77.py $(DATA)
	$(BIN)/python benchmarks/sft_then_dpo.py $(DATA)

soak: setup
	$(BIN)/python benchmarks/soak.py

constraints:
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt
