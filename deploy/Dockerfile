# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t watchd:0.1.0 .
#   docker build -f deploy/Dockerfile -t watchd-authz:0.1.0 --target authz .

# The runtime needs libstdc++, and a glibc at least as new as the builder's.
ARG BUILDER_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUNTIME_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILDER_IMAGE} AS builder
# RocksDB's bindings are generated with libclang.
RUN ls /usr/lib/llvm-*/lib/libclang.so* >/dev/null 2>&1 || \
    { apt-get update && apt-get install --yes --no-install-recommends libclang-dev; }
ENV CARGO_PROFILE_DEV_DEBUG=0 CARGO_PROFILE_RELEASE_DEBUG=0
WORKDIR /src
COPY . .
# `release` or `dev`.
ARG PROFILE=release
# By package: with --workspace, the test harness would turn on its fault hooks in `watchd`.
RUN --mount=type=cache,target=/src/target \
    cargo build --locked --profile "$PROFILE" -p watchd -p watchd-authz && \
    built="${CARGO_TARGET_DIR:-target}/$(echo "$PROFILE" | sed 's/^dev$/debug/')" && \
    mkdir -p /out/state/watchd && \
    cp "$built/watchd" "$built/authz" /etc/ssl/certs/ca-certificates.crt /out

FROM ${RUNTIME_IMAGE} AS runtime
# For sslrootcert=system.
COPY --from=builder /out/ca-certificates.crt /etc/ssl/certs/
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001

FROM runtime AS authz
COPY --from=builder /out/authz /usr/local/bin/
EXPOSE 8080
ENTRYPOINT ["authz"]

FROM runtime AS watchd
COPY --from=builder /out/watchd /usr/local/bin/
# A new Docker volume takes the owner of its mount point.
COPY --from=builder --chown=10001:10001 /out/state/ /var/lib/
EXPOSE 7400 7401
ENTRYPOINT ["watchd"]
