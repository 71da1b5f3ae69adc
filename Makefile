PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
LOWEST := .venv-lowest
EXTRAS := cluster gguf hf lm-eval onnx tflite

.PHONY: demo test test-lowest lint bench

demo: .venv/.core
	$(BIN)/bitflip demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# All the tests, or for instance: make test-lowest TESTS=tests/formats
test-lowest: $(LOWEST)/.dev
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All of them, or for instance: make bench ONLY=last_layer
ONLY ?= last_layer census first_release campaign agreement large_models files beyond_classifiers language gguf_files sweep fast_sweep lookup tape transient worst_case harden firmware guard_campaign guard cluster scaling
bench: .venv/.peers
	for name in $(ONLY); do $(BIN)/python benchmarks/$$name.py || exit 1; done

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@

# The first release needs pooch. The peers ask for torchvision, which they do not
# need here and which may not match torch.
.venv/.peers: .venv/.dev
	$(PIP) pooch pyyaml tqdm
	$(PIP) --no-deps mrfi==2.1.0 pytorchfi==0.6.0
	touch $@

# The lowest versions that pyproject.toml allows. The test tools have no bounds, so they come after.
$(LOWEST)/.dev: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	rm -f $(LOWEST)/versions.txt
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct \
		$(EXTRAS:%=--extra %) --output-file $(LOWEST)/versions.txt pyproject.toml
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) \
		--constraint $(LOWEST)/versions.txt --editable '.[dev]'
	touch $@
