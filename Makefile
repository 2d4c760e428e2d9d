# Each target installs what it lacks: Debian packages on the machine, Python packages in .venv/.

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := .venv/bin
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
# Many tests mostly wait for a timeout or a control plane, so there is a worker more than there are CPUs.
WORKERS ?= $(shell echo $$(( $(JOBS) < 4 ? $(JOBS) + 1 : 4 )))
PYTEST = $(BIN)/pytest -q -n $(WORKERS) --dist loadfile
LAUNCHER := $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
CXX_FILES = $(shell find agent bench common operator tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# For `make check`: the main paths through real agents, in files that start no other process of torch.
QUICK_TESTS = tests/simulation $(patsubst %,tests/client/test_%.py, \
  updates deltas loader lora offload audit relays mistakes released)

.PHONY: build demo demo-cluster check test test-cpp test-python test-long test-frameworks image dist test-packages bench \
  lint lint-quick format binaries sanitized tools clean
.NOTPARALLEL:

build: binaries .venv/installed

demo: build
	$(BIN)/weightsync demo $(ARGS)

demo-cluster: build tools
	$(BIN)/python -m testbed.demo $(ARGS)

# The inner loop. It leaves out clang-tidy, the sanitizers and most of the Python tests.
check: lint-quick
	cmake --build build -j $(JOBS)
	ctest --test-dir build --output-on-failure -j $(JOBS) --exclude-regex '^simulation$$'
	build/tests/simulation/simulate --schedules=300
	$(PYTEST) $(QUICK_TESTS) $(ARGS)

test: lint test-cpp test-python

# Optimised, as it ships, and again under ASan and UBSan.
test-cpp: binaries sanitized
	cmake --build build -j $(JOBS)
	ctest --test-dir build --output-on-failure -j $(JOBS)
	ctest --test-dir build/sanitize --output-on-failure -j $(JOBS)

# The tests that need no other process of torch run again on the sanitized agent and operator.
test-python: build gpu-programs sanitized tools
	$(BIN)/python -m testbed.tools
	$(PYTEST) $(ARGS)
	WEIGHTSYNC_AGENT=$(abspath build/sanitize/bin/weightsync-agent) \
	  WEIGHTSYNC_OPERATOR=$(abspath build/sanitize/bin/weightsync-operator) $(PYTEST) -m sanitized

test-long: build tools
	scripts/install-peers
	cmake --build build -j $(JOBS) --target plan
	$(BIN)/python -m testbed.tools
	$(BIN)/pytest -q -m long $(ARGS)

test-frameworks: build
	scripts/install-system-packages frameworks
	scripts/test-frameworks $(ARGS)

# The Dockerfile's last stage has the same layers and settings.
image: binaries
	scripts/install-system-packages fabric image
	scripts/install-cuda --with-nccl
	scripts/image-layers build/image
	scripts/image-pack build/image/weightsync.tar weightsync:$(VERSION) build/image/*/ -- \
	  --config.user 65532 --config.cmd weightsync-agent --config.cmd --help

dist: build
	rm -rf dist
	$(BIN)/python -m build --outdir dist
	$(BIN)/python -m testbed.tools
	build/kubernetes/bin/helm package charts/weightsync --destination dist

test-packages: dist
	$(BIN)/pytest -q tests/packages/test_packages.py $(ARGS)

bench: build
	scripts/install-peers
	cmake --build build -j $(JOBS) --target plan
	$(BIN)/python -m bench $(ARGS)

lint: lint-quick
	scripts/tidy $(JOBS)

lint-quick: build tools
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: .venv/installed tools
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

binaries:
	scripts/install-system-packages build
	scripts/install-cuda
	test -f build/build.ninja || cmake -S . -B build -G Ninja $(LAUNCHER)
	cmake --build build -j $(JOBS) --target weightsync-agent weightsync-operator weightsync_rank python_proto

sanitized: binaries
	test -f build/sanitize/build.ninja || cmake -S . -B build/sanitize -G Ninja $(LAUNCHER) \
	  -DWEIGHTSYNC_SANITIZE=address,undefined -DWEIGHTSYNC_VBMI2=ON -DCMAKE_CXX_FLAGS_RELEASE='-DNDEBUG -g1'
	cmake --build build/sanitize -j $(JOBS)

tools:
	scripts/install-system-packages test
	scripts/install-prometheus

# The package is editable, and takes its agent and rank library from build/.
.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]' --config-setting wheel.cmake=false
	touch $@

include faults.mk
include gpu.mk

clean:
	rm -rf build dist client/weightsync/bin client/weightsync/lib client/weightsync/_proto/*_pb2.py*
