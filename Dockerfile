# The default target holds the agent and the operator, and is what `make image` builds without a daemon.
# `--target examples` is for the pods in examples/.

FROM debian:12-slim AS source
WORKDIR /src
COPY scripts/install-system-packages scripts/
RUN scripts/install-system-packages build fabric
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
COPY scripts/image-layers scripts/
RUN scripts/image-layers /layers

FROM source AS client
RUN python3 -m venv /opt/weightsync && /opt/weightsync/bin/pip install --no-cache-dir '.[demo]' peft

FROM debian:12-slim AS examples
RUN apt-get update && apt-get install -y --no-install-recommends python3 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 65532 --create-home weightsync
COPY --from=client /opt/weightsync /opt/weightsync
ENV PATH=/opt/weightsync/bin:$PATH
USER 65532

FROM scratch
COPY --from=servers /layers/1-system /
COPY --from=servers /layers/2-nccl /
COPY --from=servers /layers/3-programs /
ENV PATH=/usr/local/bin:/usr/bin
USER 65532
CMD ["weightsync-agent", "--help"]
