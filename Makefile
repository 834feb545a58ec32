PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DATA ?= ../shared/data
BENCH_FLAGS ?=
GPU_CHECK_JSON ?= runs/gpu-check.json
GPU_CHECK_FLAGS ?=
WHEELS ?= .wheels

.PHONY: setup demo test test-slow test-real test-adapters test-lowest test-installs test-published lint fuzz docs bench bench-quick bench-hybrids bench-own-loss gpu-check gpu-wheels results soak constraints

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python examples/dpo_demo.py

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-real: setup
	HF_HUB_OFFLINE=0 $(BIN)/pytest -m real -s

test-slow: setup
	$(BIN)/pytest --numprocesses 2 -m slow

test-adapters: setup
	$(BIN)/pytest --numprocesses 2 -m "" tests/saving

# TRL is pinned, as tests override its private methods. The lowest transformers needs torchvision for Idefics3.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install $$(.ci/lowest-versions | grep -E '^(torch|transformers)=') 'huggingface_hub==1.33.*' \
		$$(grep '^trl==' constraints.txt) torchvision --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal

test-installs: setup
	.ci/installs

test-published: setup
	$(BIN)/pytest -m slow tests/test_site.py tests/test_package.py

docs: setup
	$(BIN)/python docs/generate.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: setup
	PYTHONPATH=tests $(BIN)/python -m fuzzing $(FUZZ)

bench: setup
	$(BIN)/python benchmarks/against_trl.py $(DATA) $(BENCH_FLAGS)

bench-quick: setup
	$(BIN)/python benchmarks/against_trl.py $(DATA) --workloads short-pairs --repeats 1 $(BENCH_FLAGS)

bench-hybrids: setup
	$(BIN)/python benchmarks/hybrids.py $(DATA) $(BENCH_FLAGS)

bench-own-loss: setup
	$(BIN)/python benchmarks/own_loss.py $(DATA) $(BENCH_FLAGS)

# It uses the machine's own Python and libraries, and installs nothing.
gpu-check:
	PYTHONPATH=src:tests:benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m gpu_check \
		--json '$(GPU_CHECK_JSON)' --wheels '$(WHEELS)' $(GPU_CHECK_FLAGS)

# filelock, TRL, and what TRL needs beyond a machine with transformers, accelerate, pandas, pyarrow and xxhash. All are pure Python.
gpu-wheels:
	mkdir -p '$(WHEELS)'
	rm -f '$(WHEELS)'/*.whl
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --python-version 3.12 --platform any \
		--constraint constraints.txt --dest '$(WHEELS)' filelock trl datasets dill multiprocess

results: setup
	$(BIN)/python benchmarks/gradient_error.py
	$(BIN)/python benchmarks/loss_curves.py $(DATA)
	$(BIN)/python benchmarks/banking77.py $(DATA)
	$(BIN)/python benchmarks/sft_then_dpo.py $(DATA)
	$(BIN)/python benchmarks/reward_model.py $(DATA)
	$(BIN)/python benchmarks/kto_beside_dpo.py $(DATA)
	$(BIN)/python benchmarks/distil_360m.py $(DATA)
	$(BIN)/python benchmarks/count_shapes.py
	$(BIN)/python benchmarks/learn_sums.py
	$(BIN)/python benchmarks/samplers.py $(DATA)
	$(BIN)/python benchmarks/sample_flips.py $(DATA)

soak: setup
	$(BIN)/python benchmarks/soak.py

constraints:
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt
