# The version in .python-version if it is installed, else a later one. The search leaves this
# directory, where pyenv would answer every name with an error about the missing version.
LOCATE = -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null
PYTHON ?= $(or $(shell python$$(cat .python-version) $(LOCATE) \
	|| (cd / && (python3 $(LOCATE) || python3.15 $(LOCATE)))),python3)
BIN = .venv/bin
READY = .venv/ready
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-slow test-cluster lint bench install-check image-check constraints

demo: $(READY)  ## The whole pipeline on a small generated data set
	$(BIN)/melaflow demo

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)  ## The tests that start servers, a browser or several pipelines
	$(PYTEST) -m slow

test-cluster: $(READY)  ## Acceptance tests of the KFP at KF_PIPELINES_ENDPOINT: see docs/cluster.md
	$(BIN)/pytest --verbose --confcutdir tests/live tests/live

# mypy and import-linter can't follow the package's three source directories, so they read
# a copy that joins them.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -R src/melaflow build/typed/ && cp -R components pipelines build/typed/melaflow/
	cd build/typed && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache -p melaflow

bench: $(READY)  ## DATA is a labelled data set; without it, images are generated
	$(BIN)/python -m benchmarks.training $(if $(DATA),--data "$(DATA)")
	$(BIN)/python -m benchmarks.scoring $(if $(DATA),--data "$(DATA)")
	for name in embedding gabor search ingest busy_machine serving scale command_scaling; do \
		PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python -m benchmarks.$$name || exit; done

image-check:  ## Build the image with buildah and run the demo in it. Needs root.
	"$(PYTHON)" docker/check.py

install-check: $(READY)  ## The demo outside the checkout, from a wheel and from a git URL
	$(BIN)/python tests/install_check.py

constraints: $(READY)  ## Pin the versions that are in .venv
	(sed -n 1p constraints.txt && $(BIN)/pip freeze --exclude-editable) > constraints.new
	mv constraints.new constraints.txt

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || "$(PYTHON)" -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
