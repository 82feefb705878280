# Three images, chosen with --target. None has been built yet: docs/kubernetes.md says what is checked, and how.
#
#   gateway    `dedup` without torch: every command that runs no model
#   vllm       vLLM's own image, with the connector
#   embedded   all of `dedup`, with torch (the default)

ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM python:3.12-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist /source \
    && python /source/deploy/docker/requirements.py /source/pyproject.toml > /dist/requirements.txt

FROM python:3.12-slim AS base
RUN useradd --uid 1000 --create-home dedup && install --directory --owner dedup /data
# The vocabulary, with the keys, and whatever is downloaded or compiled.
VOLUME /data
WORKDIR /data
ENV HF_HOME=/data/huggingface
EXPOSE 8000
ENTRYPOINT ["dedup"]
# The dependencies have a layer of their own, which a change of the source leaves alone.
COPY --from=wheel /dist/requirements.txt /source/constraints.txt /opt/dedup/
RUN pip install --no-cache-dir --constraint /opt/dedup/constraints.txt --requirement /opt/dedup/requirements.txt

FROM base AS gateway
RUN --mount=from=wheel,source=/dist,target=/dist pip install --no-cache-dir --no-deps /dist/*.whl
# Or transformers would warn, at each start, that torch is missing.
ENV TRANSFORMERS_NO_ADVISORY_WARNINGS=1
USER 1000
CMD ["serve"]

FROM ${VLLM_IMAGE} AS vllm
# No constraints: whatever vLLM has installed already stays at its version.
RUN --mount=from=wheel,source=/dist,target=/dist \
    uv pip install --system --no-cache --requirement /dist/requirements.txt \
    && uv pip install --system --no-cache --no-deps /dist/*.whl
COPY deploy/docker/vllm_drain.py /opt/dedup/
ENV PYTHONPATH=/opt/dedup
# vLLM's image has this user, but runs as root unless it is told otherwise.
USER 2000:0
WORKDIR /home/vllm

FROM base AS embedded
# On CUDA, Triton compiles its launchers when the server starts.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir --constraint /opt/dedup/constraints.txt /dist/*.whl
ENV NUMBA_CACHE_DIR=/data/numba TRITON_CACHE_DIR=/data/triton
USER 1000
CMD ["serve"]
