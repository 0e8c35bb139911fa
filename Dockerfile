# docker build -t megatron-hooks .
# This image has not been built or run by the project. See docs/guides/clusters.md.
ARG BASE=nvcr.io/nvidia/pytorch:26.07-py3
FROM ${BASE}

ARG EXTRAS=datasets
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE /opt/megatron-hooks/
COPY megatron_bridge /opt/megatron-hooks/megatron_bridge
COPY recipes /opt/megatron-hooks/recipes

# The image's Transformer Engine is compiled for its torch, so pip must fail rather than replace
# either. These pins take the place of the image's own, which may hold other packages back.
RUN pip list --format=freeze | grep -iE '^(torch|triton|transformer.engine)[a-z0-9_-]*==' > /tmp/pins.txt \
 && PIP_CONSTRAINT=/tmp/pins.txt pip install --no-cache-dir "/opt/megatron-hooks[${EXTRAS}]" \
 && megatron-hooks check tiny
