# The base needs Python 3.14 with its venv module. The CUDA libraries come with torch.
ARG BASE=python:3.14-slim-bookworm

# build.sh replaces this stage with the checkpoints of its --weights options.
FROM scratch AS entry-weights
COPY LICENSE /

FROM --platform=linux/amd64 ${BASE}

# Where torch and torchvision come from, as pip options. CUDA 12.6 suits the platform's T4 and A10G.
ARG TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cu126"

WORKDIR /opt/app
COPY requirements.txt .
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-deps $(grep '^[a-z]' requirements.txt | grep -v '^torch' | grep -v '^timm') \
    && /opt/venv/bin/pip install --no-cache-dir ${TORCH_SOURCE} $(grep '^torch' requirements.txt) \
    && /opt/venv/bin/pip install --no-cache-dir -r requirements.txt

ENV PATH=/opt/venv/bin:$PATH HF_HUB_OFFLINE=1 XDG_CACHE_HOME=/tmp NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/opt/numba
COPY nucensus nucensus
COPY weights weights
COPY --from=entry-weights / entry-weights/
COPY sample sample
COPY process.py LICENSE ./

# A run at build time checks the image and compiles the post-processing. Numba's cache
# is keyed by the sources' modification times, which an image truncates to seconds.
RUN find nucensus -name '*.py' -exec touch -d 2000-01-01 {} + \
    && python process.py --input sample --output /tmp/check --device cpu --tta 1 \
    && rm -r /tmp/check \
    && useradd --no-create-home --uid 1000 nucensus \
    && chmod -R a+rX /opt/app && chmod -R a+rwX /opt/numba \
    && install -d -m 777 /output

USER nucensus
ENTRYPOINT ["python", "/opt/app/process.py"]
