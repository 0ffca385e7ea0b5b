# docker build -f docker/tpu.Dockerfile -t dualtrain:tpu .    docs/install.md has the lines that run it.
# libtpu comes as a wheel. torch-xla needs a shared libpython, which this base has.
FROM python:3.11.15-slim-bookworm

# The packages come first, so that a change to the code rebuilds only the small layers.
WORKDIR /opt/dualtrain
COPY docker/tpu.txt ./
RUN pip install --no-cache-dir --no-deps --requirement tpu.txt
# The release that this torch-xla names. An empty value leaves it out, for an image that only rehearses on the CPU.
ARG LIBTPU=0.0.21
RUN if [ -n "$LIBTPU" ]; then pip install --no-cache-dir "libtpu==$LIBTPU"; fi

COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY dualtrain dualtrain
RUN pip install --no-cache-dir --no-deps --no-build-isolation . && pip check

RUN useradd --uid 1000 --home-dir /work --create-home trainer
USER 1000
# With these, `--user` may name any id, and the caches land in the mounted folder.
ENV HOME=/work USER=trainer
WORKDIR /work
ENTRYPOINT ["dualtrain"]
CMD ["doctor"]
