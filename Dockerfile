# The default target holds the agent and the operator. `--target examples` is for the pods in examples/.

FROM debian:12-slim AS source
WORKDIR /src
COPY scripts/install-system-packages scripts/
RUN scripts/install-system-packages build
COPY scripts/conda-unpack scripts/install-cuda scripts/
RUN scripts/install-cuda --with-nccl
COPY CMakeLists.txt pyproject.toml README.md LICENSE ./
COPY cmake cmake
COPY common common
COPY agent agent
COPY operator operator
COPY client client

FROM source AS servers
RUN cmake -S . -B build -G Ninja -DBUILD_TESTING=OFF -DWEIGHTSYNC_CUDA=ON
RUN cmake --build build --target weightsync-agent weightsync-operator

FROM source AS client
RUN python3 -m venv /opt/weightsync && /opt/weightsync/bin/pip install --no-cache-dir '.[demo]' peft

FROM debian:12-slim AS runtime
ARG LIBRARIES="libabsl20220623 libcpp-httplib0.11 libfmt9 libgrpc++1.51 libgrpc29 libhwy1 \
    libprometheus-cpp-core1.0 libprotobuf32 libre2-9 libspdlog1.10 libssl3 libxxhash0 libzstd1"
RUN apt-get update && apt-get install -y --no-install-recommends $LIBRARIES && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 65532 --create-home weightsync

FROM runtime AS examples
RUN apt-get update && apt-get install -y --no-install-recommends python3 && rm -rf /var/lib/apt/lists/*
COPY --from=client /opt/weightsync /opt/weightsync
ENV PATH=/opt/weightsync/bin:$PATH
USER 65532

FROM runtime
# For RDMA. The agent loads it only when it is needed.
RUN apt-get update && apt-get install -y --no-install-recommends libfabric1 ibverbs-providers && rm -rf /var/lib/apt/lists/*
COPY --from=servers /src/build/bin/weightsync-agent /src/build/bin/weightsync-operator /usr/local/bin/
# The container runtime adds the driver, but not NCCL.
COPY --from=source /src/.cuda/lib/libnccl.so.2 /usr/local/lib/
COPY --from=source /src/.cuda/share/doc/nccl /usr/share/doc/nccl
RUN ldconfig
COPY LICENSE /usr/share/doc/weightsync/
USER 65532
CMD ["weightsync-agent", "--help"]
