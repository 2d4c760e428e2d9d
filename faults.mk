# The checks that take too long for `make test`. docs/contributing.md describes them.

.PHONY: chaos soak simulate fuzz test-threads test-arm test-rdma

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

.PHONY: mutate
mutate: build
	cmake --build build -j $(JOBS) --target simulate
	$(BIN)/python scripts/mutate $(ARGS)
