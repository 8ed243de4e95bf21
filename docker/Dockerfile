# The image of every pipeline step. Build it from the repository's root:
#
#     docker build -f docker/Dockerfile -t melaflow .
#
# PyPI's torch brings its own CUDA libraries, so one plain base serves GPU and CPU nodes.

# A Debian or Ubuntu image whose python3 is 3.14 or later, with venv.
ARG BASE_IMAGE=docker.io/library/python:3.14-slim-trixie


# Apart from pyproject.toml's other settings, so that only a changed dependency redoes the big layer.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml /
RUN python3 -c "import tomllib; print(*tomllib.load(open('/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > /requirements.txt


FROM ${BASE_IMAGE} AS dependencies
# https://download.pytorch.org/whl/cpu leaves CUDA out, and .../cu126 supports older GPUs and drivers.
# Such a build conflicts with the CUDA 13 pins in constraints.txt, so those are dropped.
ARG TORCH_INDEX_URL=""
ENV PATH=/opt/melaflow/bin:$PATH
COPY constraints.txt /opt/melaflow/
COPY --from=requirements /requirements.txt /opt/melaflow/
RUN python3 -m venv /opt/melaflow && cd /opt/melaflow \
    && if [ -n "$TORCH_INDEX_URL" ]; then \
        sed -i -E '/^(cuda|nvidia)-/d' constraints.txt \
        && pip install --no-cache-dir --no-deps -c constraints.txt --index-url "$TORCH_INDEX_URL" torch torchvision; \
    fi \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt


FROM dependencies AS wheel
COPY pyproject.toml README.md LICENSE /source/
COPY components /source/components
COPY pipelines /source/pipelines
COPY src /source/src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source


FROM dependencies
# timm models to bake in, separated by spaces, for clusters that can't reach Hugging Face.
ARG WEIGHTS=""
ENV HF_HOME=/opt/huggingface
# timm's pretrained config names each model's repository, which isn't always timm/NAME.
# Any uid may read the baked weights, and download others beside them.
RUN mkdir "$HF_HOME" \
    && python3 -c "import sys, timm, huggingface_hub as hub; [hub.hf_hub_download(config.hf_hub_id, config.hf_hub_filename or 'model.safetensors') for config in map(timm.get_pretrained_cfg, sys.argv[1:])]" $WEIGHTS \
    && chmod -R a+rwX "$HF_HOME" \
    && mkdir -m 1777 /work
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps --no-index /wheel/*.whl
# A cluster may force a uid that /etc/passwd lacks. HOME and USER spare libraries the look-up.
ENV HOME=/tmp USER=melaflow PYTHONUNBUFFERED=1
# The image has no C compiler, which torch's Triton kernels need at run time.
ENV TORCH_DISABLE_NATIVE_JIT=1
# GKE mounts the node's NVIDIA driver at /usr/local/nvidia, and doesn't update the search paths.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
WORKDIR /work
USER 10001:10001
CMD ["melaflow", "--help"]
