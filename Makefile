PYTHON ?= python3
BIN := .venv/bin
STUBS_BIN := .venv-stubs/bin
LOWEST_BIN := .venv-lowest/bin
CLIENTS_BIN := .venv-clients/bin
PEERS_BIN := .venv-peers/bin
KERNEL_SOURCES := $(wildcard services/runtime/draftlane_runtime/backend/cpu/csrc/*)
# One exact version, since a range can pull in several gigabytes of CUDA libraries.
TORCH := torch==2.13.0
# A CUDA build of torch brings its own Triton. A CPU build brings none, and the tests need one.
TRITON := triton==3.6.0
# The checkout's packages, for a Python that has not installed them.
SOURCES := $(CURDIR):$(CURDIR)/client:$(CURDIR)/proto$(subst $(eval) ,,$(patsubst %,:$(CURDIR)/%,$(wildcard services/*)))

# Many tests spend their time waiting, so three processes keep two cores busy.
PARALLEL := --numprocesses=3 --dist=worksteal
# Tests start many processes, and without cached bytecode each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE
REPORT := gpu-check.json
PROMPT := Write a Python function that merges two sorted lists.

.PHONY: install run test test-lowest test-slow test-references test-clients chaos test-triton gpu-kit gpu-kit-check gpu-check
.PHONY: test-triton-compiled test-triton-interpreted cluster-test manifests
.PHONY: test-release gpu-check-reduced k8s-check docs lint format stubs compare figures proto-check proto-baseline clean

install: .venv/.installed

.venv/.installed: pyproject.toml setup.py $(KERNEL_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f services/runtime/draftlane_runtime/_kernels.*.so
	$(BIN)/pip install --quiet $(TORCH) --editable '.[services,dev]'
	@$(BIN)/python -c 'import draftlane_runtime._kernels' 2>/dev/null || \
		{ echo 'The CPU kernels did not build. They need a C compiler and the Python headers.' >&2; exit 1; }
	$(BIN)/python -c 'import triton' 2>/dev/null || test "$$(uname)" != Linux || $(BIN)/pip install --quiet $(TRITON)
	touch $@

run: install
	$(BIN)/draftlane generate "$(PROMPT)" --max-tokens 128 --compare

test: install
	$(BIN)/pytest $(PARALLEL)

# Every lower bound in pyproject.toml, as an exact version. torch is the exception: see TORCH.
# It starts with hard links to .venv's packages, so that only those whose versions differ are installed.
.venv-lowest/.installed: pyproject.toml .venv/.installed
	rm -rf .venv-lowest
	$(BIN)/python -m venv --without-pip .venv-lowest
	cp -R -l .venv/lib .venv-lowest
	$(LOWEST_BIN)/python -m pip install --quiet $(TORCH) --editable '.[services,dev]' \
		$$(sed -nE '/"torch>=/d; s/^ +"([a-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
	touch $@

# The tests that lean on those libraries.
test-lowest: .venv-lowest/.installed
	$(LOWEST_BIN)/python -m pytest $(PARALLEL) tests/client/gateway tests/client/rpc tests/client/text tests/host tests/proto \
		tests/runtime/loading tests/runtime/models

test-slow: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m slow

# What takes too long for every change.
test-release: test-triton-compiled gpu-kit-check test-clients cluster-test .references/.installed
	$(BIN)/pytest -m 'release and not references'
	PYTHONPATH=.references $(BIN)/pytest -m 'release and references' tests/runtime --capture=no

# The heads' reference needs an older transformers. It goes in front of .venv, and takes only torch from there.
# Of AutoGPTQ only the Python is run, so its last wheel serves any Python.
.references/.installed: .venv/.installed
	rm -rf .references
	$(BIN)/pip install --quiet --target .references transformers==5.19.0 datasets==5.1.0 loguru pydantic-settings
	$(BIN)/pip install --quiet --target .references --no-deps speculators==0.9.0 hs-connectors==0.9.0
	$(BIN)/pip install --quiet --target .references --no-deps --only-binary :all: --python-version 3.11 \
		accelerate==1.16.0 auto-gptq==0.7.1 autoawq==0.2.7.post3 compressed-tensors==0.21.0 peft==0.22.0 tiktoken==0.14.0
	$(BIN)/pip install --quiet --target .references --no-deps \
		nvidia-modelopt==0.49.0 nvidia-ml-py omegaconf==2.4.0 antlr4-python3-runtime==4.9.3 pulp==3.3.2
	touch $@

test-references: .references/.installed
	TRITON_INTERPRET=1 PYTHONPATH=.references $(BIN)/pytest -m 'references and not release' tests/runtime

# The clients have needs of their own, so they get an environment that falls back on .venv.
.venv-clients/.installed: tests/clients/requirements.txt .venv/.installed
	test -x $(CLIENTS_BIN)/pip || $(PYTHON) -m venv .venv-clients
	$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
		> "$$($(CLIENTS_BIN)/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	$(CLIENTS_BIN)/pip install --quiet -r $<
	ln -sf ../../$(BIN)/draftlane $(CLIENTS_BIN)/draftlane
	touch $@

# Unlike the others, these two come from npm. They are not pinned, since what they send is what has to work.
.agents/.installed:
	npm install --silent --prefix .agents @anthropic-ai/claude-code @openai/codex
	touch $@

test-clients: .venv-clients/.installed .agents/.installed
	LITELLM_LOCAL_MODEL_COST_MAP=True HF_DATASETS_OFFLINE=1 no_proxy=127.0.0.1 $(CLIENTS_BIN)/python -m pytest -m clients tests/clients

chaos: install
	$(BIN)/pytest -m chaos

test-triton: test-triton-compiled test-triton-interpreted

COMPILED := tests/runtime/backend/gpu/test_compiles.py
test-triton-compiled: install
	TRITON_INTERPRET=1 $(BIN)/pytest -m triton $(COMPILED)

test-triton-interpreted: install
	TRITON_INTERPRET=1 $(BIN)/pytest -m triton --ignore=$(COMPILED)

gpu-kit: install
	$(BIN)/python -m benchmarks.gpu_kit $(FLAGS)

gpu-kit-check: install
	$(BIN)/pytest -m kit

# Installs nothing: PYTHON must have a CUDA build of torch already.
gpu-check:
	PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu_check --out "$(REPORT)" $(FLAGS)

gpu-check-reduced: install
	TRITON_INTERPRET=1 $(MAKE) gpu-check PYTHON=$(BIN)/python

k8s-check: install
	$(BIN)/pytest -m k8s

manifests: install
	$(BIN)/python -m k8s.scripts.manifests

# CONTEXT and REGISTRY count only on the command line, so that no exported variable sends the tests to a cluster.
on_command_line = $(if $(filter command line,$(origin $(1))),$$$(1))
cluster-test: install
	$(BIN)/pytest -m cluster tests/cluster --capture=no $(FLAGS) \
		--cluster-context="$(call on_command_line,CONTEXT)" --cluster-registry="$(call on_command_line,REGISTRY)"

# A peer that does not install is named in the table, and the others still run.
# OpenVINO's exporter brings torchvision, has no use for it here, and fails if it was built for another torch.
.venv-peers/.installed: benchmarks/compare/peers/requirements.txt
	test -x $(PEERS_BIN)/pip || $(PYTHON) -m venv .venv-peers
	failed=; for peer in $$(cat $<); do $(PEERS_BIN)/pip install --quiet $(TORCH) "$$peer" || failed=1; done; \
		test -n "$$failed" || touch $@
	$(PEERS_BIN)/pip uninstall --quiet --yes torchvision
	test ! -x $(PEERS_BIN)/opt_in_out || $(PEERS_BIN)/opt_in_out --opt_out

compare: install .venv-peers/.installed
	$(BIN)/python -m benchmarks.compare $(FLAGS)

figures: install $(if $(filter comparison,$(PART)),.venv-peers/.installed)
	$(BIN)/python -m benchmarks.figures "$(PART)" --flags="$(FLAGS)"

docs: install
	$(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Stubs refuse runtimes older than their generator, so it is the oldest version that pyproject.toml allows.
STUBS_OUT := proto
stubs:
	test -x $(STUBS_BIN)/pip || $(PYTHON) -m venv .venv-stubs
	$(STUBS_BIN)/pip install --quiet grpcio-tools==1.71.2 mypy-protobuf==3.6.0
	PATH="$(STUBS_BIN):$$PATH" $(STUBS_BIN)/python -m grpc_tools.protoc -I proto proto/draftlane_proto/v1/*.proto \
		$(patsubst %,--%_out=$(STUBS_OUT),python grpc_python mypy mypy_grpc)

proto-check:
	@command -v buf >/dev/null || { echo 'Install buf, from conda-forge or as @bufbuild/buf from npm.' >&2; exit 1; }
	buf lint proto
	buf breaking proto --against proto/baseline.binpb
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) stubs STUBS_OUT=build/stubs
	diff --exclude='*.proto' --exclude='__*' build/stubs/draftlane_proto/v1 proto/draftlane_proto/v1

# After adding to the protocol, so that the addition is protected too.
proto-baseline: proto-check
	buf build proto --exclude-source-info --output proto/baseline.binpb

clean:
	rm -rf .venv .venv-lowest .venv-stubs .venv-peers .venv-clients .agents .references build dist *.egg-info services/runtime/draftlane_runtime/_kernels.*.so

include k8s/commands.mk
