# One file for every image of matrix.toml, which supplies the arguments: build it with
# `nox -s image -- TARGET` or through bake.json. It keeps to what Podman 4.3 understands.

ARG BASE_IMAGE=set-BASE_IMAGE-or-build-through-nox-or-bake

# An offline build replaces this stage: --build-context wheelhouse=DIR
FROM scratch AS wheelhouse

# The pip options and secrets stay in this stage, which is not shipped.
# hadolint ignore=DL3006
FROM ${BASE_IMAGE} AS packages
# hadolint ignore=DL3002
USER 0
ARG TORCH="" FLAVOUR="" EXTRAS="" MODELS="" NUMPY PYTEST TORCH_INDEX_URL="" TORCH_COMMAND=""
# Podman's cache does not look into a mount, so this changes when the wheels do.
ARG WHEELHOUSE_STATE=""
COPY suite/greenproof/containers/install.py /install/
RUN --mount=type=bind,from=wheelhouse,target=/wheelhouse \
    --mount=type=secret,id=PIP_CONFIG_FILE \
    --mount=type=secret,id=PIP_CERT \
    --mount=type=secret,id=NETRC \
    python3 /install/install.py

# hadolint ignore=DL3006
FROM ${BASE_IMAGE}
USER 0
ARG COMPILER="" PACKAGES=""
COPY suite/greenproof/containers/toolchain.py /opt/greenproof/
RUN python3 /opt/greenproof/toolchain.py
COPY --from=packages /opt/greenproof /opt/greenproof
# torch asks for the user's name, and the caller's id has none in here.
ENV PATH=/opt/greenproof/venv/bin:${PATH} HOME=/tmp USER=user PYTHONUNBUFFERED=1
COPY LICENSE /opt/greenproof/
COPY reference /opt/greenproof/reference
COPY suite /opt/greenproof/suite
COPY docker/matrix.toml /opt/greenproof/docker/
ARG BASE_IMAGE NAME TAG VERSION COMMIT="" MODIFIED=""
RUN python -m greenproof.containers.seal
LABEL org.opencontainers.image.title="greenproof" \
      org.opencontainers.image.description="Conformance and benchmark suite for PyTorch accelerators (${NAME})" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${COMMIT}" \
      org.opencontainers.image.base.name="${BASE_IMAGE}"
USER 10001:10001
WORKDIR /results
ENTRYPOINT ["greenproof"]
CMD ["run"]
