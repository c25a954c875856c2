# For CPUs:         docker build -t tapetum .
# For NVIDIA GPUs:  docker build -t tapetum --build-arg BASE=nvidia/cuda:13.0.1-runtime-ubuntu24.04 .
#
# The binary is the same. On a GPU it loads NVRTC, cuBLASLt and NCCL, which NVIDIA's runtime image has.
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package tapetum

FROM ${BASE}
# The fonts are for PDF files that do not embed their own.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates fontconfig fonts-noto-core fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/tapetum /usr/local/bin/tapetum
COPY deploy/tgi-entrypoint.sh /tgi-entrypoint.sh
RUN ln -s /tgi-entrypoint.sh /usr/local/bin/text-generation-launcher

# Downloads and compiled kernels are kept in /data, where TGI's users mount a volume.
ENV TAPETUM_HOST=0.0.0.0 HF_HOME=/data XDG_CACHE_HOME=/data/cache
EXPOSE 8000
ENTRYPOINT ["tapetum"]
