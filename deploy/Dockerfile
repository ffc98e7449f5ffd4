# From the repository's root:
#   docker build --file deploy/Dockerfile --build-arg SNOWSHED_BUILD_COMMIT=$(git rev-parse --short=12 HEAD) --tag snowshed:0.3.0 .

# A release replaces this stage with a folder of the binaries that it has already built.
FROM rust:1.95-slim-bookworm AS build
ARG TARGETARCH
ARG SNOWSHED_BUILD_COMMIT
WORKDIR /source
COPY . .
RUN CARGO_PROFILE_RELEASE_STRIP=true cargo install --locked --path . --root "/out/$TARGETARCH"

# glibc and the system's root certificates, with no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
ARG TARGETARCH
COPY --from=build /out/$TARGETARCH/bin/snowshed /usr/local/bin/snowshed
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
# Loopback is out of a published port's reach. SNOWSHED_LISTEN here would override a config file's `listen`.
ENV SNOWSHED_DEFAULT_LISTEN=0.0.0.0:6380
EXPOSE 6380
# The probe sees SNOWSHED_* variables but not the container's arguments: set the address with a variable.
HEALTHCHECK --interval=10s --timeout=3s CMD ["/usr/local/bin/snowshed", "ping"]
ENTRYPOINT ["/usr/local/bin/snowshed"]
