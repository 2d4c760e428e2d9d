# The checks that take too long for `make test`. docs/contributing.md describes them.

.PHONY: chaos soak simulate fuzz test-threads test-arm test-rdma test-node test-gitops

chaos: build
	scripts/install-system-packages chaos
	$(BIN)/python -m chaos $(ARGS)

soak: build
	$(BIN)/python -m chaos.soak $(ARGS)

simulate: binaries
	cmake --build build -j $(JOBS) --target simulate
	build/tests/simulation/simulate $(ARGS)

fuzz:
	scripts/install-system-packages build fuzz
	scripts/fuzz $(ARGS)

test-threads: build
	JOBS=$(JOBS) scripts/test-threads $(ARGS)

test-arm:
	scripts/install-system-packages build arm
	JOBS=$(JOBS) scripts/test-arm $(ARGS)

test-rdma: build
	scripts/install-system-packages guest
	cmake --build build -j $(JOBS) --target transport_test
	$(BIN)/python -m testbed.guest.image
	$(BIN)/pytest -q --timeout 1200 tests/rdma/test_verbs.py $(ARGS)

test-node: build image
	scripts/install-system-packages guest
	$(BIN)/python -m testbed.tools
	$(BIN)/python -m testbed.guest.image
	$(BIN)/pytest -v --timeout 3600 tests/node/test_*.py $(ARGS)

test-gitops: build tools
	$(BIN)/pytest -q tests/gitops/test_*.py $(ARGS)

.PHONY: mutate
mutate: build
	cmake --build build -j $(JOBS) --target simulate
	$(BIN)/python scripts/mutate $(ARGS)
