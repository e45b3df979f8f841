# Every target sets up .venv by itself. If $(PYTHON) already has a recent PyTorch, .venv borrows that Python's
# packages, and only what is missing gets downloaded.
PYTHON ?= python3
VENV ?= .venv
# Further requirements, such as torch==2.13.0.
PINS ?=
# Passed to the target's command, such as: make bench ARGS="--quick encoder-*"
ARGS ?=
# The tests that `make test` takes, as an expression of pytest's markers. Leave it empty for all.
MARKERS ?= not slow

BIN := $(VENV)/bin
KERNEL_TESTS := tests/kernels tests/compile tests/driver
FAMILY_TESTS := tests/transformer/huggingface/test_all_families.py tests/transformer/huggingface/test_loss.py
GRAPH_TESTS := $(wildcard tests/transformer/*graphs.py tests/transformer/huggingface/*graphs.py) \
	$(wildcard tests/transformer/huggingface/test_generate*.py) tests/transformer/models/test_replay.py
# Borrowed tools have no script in $(BIN). -P keeps the checkout's folders from shadowing installed packages.
RUN := $(BIN)/python -P -m
# Prints a .pth line that adds the packages of the Python that runs it.
BORROW := import sys; print("import site", *(f"site.addsitedir({p!r})" for p in sys.path if p.endswith("-packages")), sep="; ")

# The Tritons that `make tritons` tries, from the oldest that is supported.
TRITONS ?= 3.6 3.7 3.8 3.9
# The editable install is a tree of links, so it is made again when one of these folders gains or loses a file.
FOLDERS := $(shell find transformer kernels benchmarks -type d -not -name __pycache__ -not -path '*/results*')

.PHONY: bench peers gpu-check test families stand-in-gpu tritons sweep lint clean

bench: $(VENV)/huggingface.installed
	set -f; $(BIN)/fusedformer bench $(ARGS)

# The optional peers of the benchmarks. Without them, `bench` and `gpu-check` report those as not installed.
peers: $(VENV)/peers.installed

# Test, tune, time and profile on this GPU. Run it again to go on where it stopped. Without a GPU it is a rehearsal.
# It runs on links that are laid out like the package, so a Python that has these modules needs no pip and no network.
CHECK_NEEDS := torch triton transformers numpy matplotlib rich typer pytest hypothesis
CHECK_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
HAS_ALL := import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))
gpu-check:
	$(CHECK_PYTHON) -P -c '$(HAS_ALL)' $(CHECK_NEEDS) || $(MAKE) $(VENV)/test.installed
	rm -rf build/linked && mkdir -p build/linked/fusedformer
	ln -s "$(CURDIR)"/transformer/* "$(CURDIR)/kernels" "$(CURDIR)/benchmarks" build/linked/fusedformer
	set -f; export PYTHONPATH="$(CURDIR)/build/linked$${PYTHONPATH:+:$$PYTHONPATH}"; \
		exec $$(command -v $(BIN)/python || echo $(PYTHON)) -P -m fusedformer.benchmarks gpu-check $(ARGS)

test: $(VENV)/test.installed
	$(RUN) pytest -n auto --maxprocesses 16 --dist loadgroup -m "$(MARKERS)" $(ARGS)

# Every Hugging Face family against its stock self, where `make test` takes a sample.
families: $(VENV)/test.installed
	FUSEDFORMER_SWEEP=1 $(MAKE) test ARGS="$(FAMILY_TESTS) $(ARGS)"

# Graphs and generation on `cuda` tensors, against a stand-in for the CUDA runtime. Needs no GPU.
stand-in-gpu: $(VENV)/test.installed
	$(BIN)/python -P tests/stand_in_gpu/run.py $(or $(ARGS),$(GRAPH_TESTS))

# The kernels' values, compilation and launches on each Triton. Needs no GPU.
tritons: $(VENV)/test.installed $(TRITONS:%=$(VENV)/triton-%)
	set -e; for version in $(TRITONS); do \
		PYTHONPATH=$(abspath $(VENV))/triton-$$version $(MAKE) test MARKERS= ARGS="$(KERNEL_TESTS) $(ARGS)"; \
	done

# Compile and launch every kernel feature for every supported architecture. Needs no GPU.
sweep: $(VENV)/test.installed
	FUSEDFORMER_SWEEP=1 $(RUN) pytest tests/compile/test_compile.py tests/driver $(ARGS)

# mypy cannot follow the mapping in setup.py, so it reads the source through links laid out like the package.
lint: $(VENV)/lint.installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	rm -rf $(VENV)/linked && mkdir -p $(VENV)/linked/fusedformer
	ln -s "$(CURDIR)"/transformer/* "$(CURDIR)/kernels" "$(CURDIR)/benchmarks" $(VENV)/linked/fusedformer
	MYPYPATH=$(VENV)/linked $(RUN) mypy -p fusedformer

clean:
	rm -rf $(VENV) build *.egg-info

$(VENV)/created:
	if $(PYTHON) -c 'import pip, torch; assert torch.__version__ >= "2.11"' 2>/dev/null; then \
		$(PYTHON) -m venv --without-pip $(VENV) && \
		$(PYTHON) -c '$(BORROW)' > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"; \
	else \
		$(PYTHON) -m venv $(VENV); \
	fi
	touch $@

# The stem names an extra in pyproject.toml. The first attempt uses no network. PyTorch's GPU builds bring their own
# Triton, which must stay; its CPU build brings none.
$(VENV)/%.installed: pyproject.toml setup.py $(FOLDERS) $(VENV)/created
	$(RUN) pip install --quiet --no-index --no-build-isolation --editable ".[$*]" $(PINS) >/dev/null 2>&1 || \
		$(RUN) pip install --editable ".[$*]" $(PINS)
	$(BIN)/python -P -c 'import triton' 2>/dev/null || $(RUN) pip install --editable ".[triton]"
	touch $@

$(VENV)/triton-%: | $(VENV)/created
	$(RUN) pip install --quiet --no-deps --target $@ "triton==$*.*"
