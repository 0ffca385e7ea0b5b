# docker build -f docker/cuda.Dockerfile -t dualtrain:cuda .    docs/install.md has the lines that run it.
# torch's wheels bring CUDA and the host brings the driver. The full base has the C compiler that torch.compile needs.
FROM python:3.11.15-bookworm

# The packages come first, so that a change to the code rebuilds only the small layers.
WORKDIR /opt/dualtrain
COPY docker/cuda.txt ./
RUN pip install --no-cache-dir --no-deps --requirement cuda.txt

COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY dualtrain dualtrain
RUN pip install --no-cache-dir --no-deps --no-build-isolation . && pip check

# enroot and the NVIDIA Container Toolkit hand over the GPUs that these ask for. GKE mounts the driver at this path.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV PATH=/usr/local/nvidia/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64

RUN useradd --uid 1000 --home-dir /work --create-home trainer
USER 1000
# With these, `--user` may name any id, and the caches land in the mounted folder.
ENV HOME=/work USER=trainer
WORKDIR /work
ENTRYPOINT ["dualtrain"]
CMD ["doctor"]
