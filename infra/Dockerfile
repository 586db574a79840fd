# docker build -f infra/Dockerfile --target cpu -t vidray:cpu .
# docker build -f infra/Dockerfile --target gpu -t vidray:gpu .

# Ray refuses a node whose Python differs from the head's, so both images have this one base.
FROM python:3.11-slim-trixie AS python
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore


FROM python AS source
WORKDIR /source
COPY . .
# FAISS is left to each image, since its two builds own the same files.
RUN pip wheel --no-deps --wheel-dir /wheel . \
    && python -c "import tomllib; \
        project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
        print(*(d for d in project['dependencies'] if not d.startswith('faiss')), sep='\n')" \
        > requirements.txt


FROM python AS common
# KubeRay's probes call wget. Triton and DeepSpeed compile on first use.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*
# No venv, since KubeRay may start Ray in a login shell, which resets PATH.
COPY --from=source /source/requirements.txt /source/constraints.txt /opt/vidray/
RUN pip install --constraint /opt/vidray/constraints.txt --requirement /opt/vidray/requirements.txt
# Without this file, Ray's dashboard probes cloud metadata addresses even with usage statistics off.
RUN useradd --uid 1000 --user-group --create-home vidray \
    && install --directory --owner vidray --group vidray /data \
    && echo '{}' > /home/vidray/ray_bootstrap_config.yaml
# vidray sets most of these on import, which is too late for `ray start` and `mlflow server`.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1 \
    VIDRAY_HOME=/data/vidray \
    HF_HOME=/data/huggingface
WORKDIR /home/vidray
CMD ["vidray", "--help"]


# torch and faiss-gpu bring their CUDA libraries as wheels, and the host brings the driver.
FROM common AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install --constraint /opt/vidray/constraints.txt faiss-gpu==1.15.1
RUN --mount=from=source,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 1000:1000


FROM common AS cpu
RUN pip install --constraint /opt/vidray/constraints.txt faiss-cpu
RUN --mount=from=source,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 1000:1000
