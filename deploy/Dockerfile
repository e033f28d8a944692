# One image for the head and the workers, so that all have the same code. From the repository's root:
#   docker build -f deploy/Dockerfile -t example.com/ulpfuzz:0.1.0 .
ARG BASE=rayproject/ray:2.61.0-py311-gpu
FROM ${BASE}

# The release under test, and any other library that your kernels import.
ARG PACKAGES="torch==2.13.0"
RUN pip install --no-cache-dir ${PACKAGES}

COPY --chown=ray pyproject.toml README.md /home/ray/source/
COPY --chown=ray fuzzer /home/ray/source/fuzzer
COPY --chown=ray cluster /home/ray/source/cluster
COPY --chown=ray refs /home/ray/source/refs
RUN pip install --no-cache-dir /home/ray/source && rm -r /home/ray/source

ENV RAY_worker_niceness=0
