# The Ray head, the samplers and the trainers all use this image. Torch's wheels include the CUDA libraries.
FROM python:3.14-slim-trixie

# KubeRay's probes call wget, and train.compile=true needs a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends wget gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY constraints.txt pyproject.toml README.md /source/
COPY conf /source/conf
COPY loaders /source/loaders
COPY graphsage_dist /source/graphsage_dist
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[cluster,fraud,serve]' && rm -rf /source

# Without ray_bootstrap_config.yaml in the home directory, Ray's head queries cloud metadata addresses.
RUN useradd --uid 1000 --create-home ray && echo '{}' > /home/ray/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    NUMBA_CACHE_DIR=/tmp/numba XDG_CACHE_HOME=/tmp/cache TRITON_CACHE_DIR=/tmp/triton
USER 1000
WORKDIR /home/ray
CMD ["graphsage-dist", "--help"]
