# For a machine with a GPU. `make gpu-check ARGS=--help` lists the stages.

.PHONY: gpu-check gpu-bundle gpu-programs

gpu-check: gpu-programs
	PYTHON=$(abspath $(BIN)/python) scripts/gpu-check $(ARGS)

# The same check, packed for a host that cannot build it.
gpu-bundle: gpu-programs
	$(BIN)/python scripts/gpu-bundle build/weightsync-gpu.tar.gz

gpu-programs: build
	cmake --build build -j $(JOBS)
