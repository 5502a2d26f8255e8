# From the checkout: docker build -f conf/kubernetes/Dockerfile -t spark-llm .
ARG SPARK_IMAGE=apache/spark:4.0.1-scala2.13-java17-python3-ubuntu
FROM ${SPARK_IMAGE}
USER root
# Triton compiles at start-up, and needs a compiler and Python's headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
# The image's Python 3.10 would get an old vLLM. For a driver older than 580, pass --build-arg VLLM='vllm<0.20'.
ARG VLLM=vllm
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv \
    && UV_PYTHON_INSTALL_DIR=/opt/python /opt/uv/bin/uv venv --python 3.12 /opt/vllm \
    && /opt/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/vllm/bin/python "$VLLM"
COPY pyproject.toml README.md LICENSE /src/
COPY spark_llm /src/spark_llm
RUN python3 -m venv /opt/spark-llm && /opt/spark-llm/bin/pip install --no-cache-dir '/src[documents,matching]'
COPY conf/get-gpus.sh /opt/spark/get-gpus.sh
ENV PYSPARK_PYTHON=/opt/spark-llm/bin/python SPARK_LLM_VLLM_PYTHON=/opt/vllm/bin/python
# GKE mounts the driver here.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 LIBRARY_PATH=/usr/local/nvidia/lib64
USER spark
