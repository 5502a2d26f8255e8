#!/usr/bin/env bash
# Installs spark_llm and vLLM on one node: an EMR bootstrap action, a Dataproc initialization action, or a Databricks
# init script. The wheel, a path or an s3:// or gs:// URL, is the first argument, or $SPARK_LLM_WHEEL, or on Dataproc
# the metadata spark-llm-wheel. $VLLM_REQUIREMENT, or the metadata vllm-requirement, chooses another vLLM.
set -euo pipefail
# EMR runs this as the user hadoop.
[ "$(id -u)" = 0 ] || exec sudo -E bash "$0" "$@"

metadata() { "${METADATA:-/usr/share/google/get_metadata_value}" "attributes/$1" 2>/dev/null || true; }
wheel=${1:-${SPARK_LLM_WHEEL:-$(metadata spark-llm-wheel)}}
: "${wheel:?Give the path or URL of the spark_llm_batch wheel.}"
case $wheel in
s3://*) aws s3 cp "$wheel" /tmp/ && wheel=/tmp/${wheel##*/} ;;
gs://*) gsutil cp "$wheel" /tmp/ && wheel=/tmp/${wheel##*/} ;;
esac

root=${INSTALL_ROOT:-/opt}
if [ -n "${DATABRICKS_RUNTIME_VERSION:-}" ]; then
    python=/databricks/python/bin/python root=${INSTALL_ROOT:-/local_disk0}
    "$python" -m pip install "$wheel"
else
    # python3 is too old on EMR, and recent releases of vLLM need 3.11.
    python=${PYTHON:-$(command -v python3.12 || command -v python3.11 || command -v python3)}
    # Without the [spark] extra: the platform puts its own PySpark on the path.
    "$python" -m venv "$root/spark-llm"
    "$root/spark-llm/bin/pip" install "$wheel"
fi

# From 0.20 on, vLLM's default build is for CUDA 13, which needs driver 580. Both versions are ones that the tests run.
vllm=${VLLM_REQUIREMENT:-$(metadata vllm-requirement)}
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1 || true)
if [ -z "$vllm" ] && [[ $driver =~ ^([0-9]+)\. ]] && [ "${BASH_REMATCH[1]}" -lt 580 ]; then
    vllm=vllm==0.19.1
fi
# vLLM pins torch and much else, so it lives apart.
"$python" -m venv "$root/vllm"
"$root/vllm/bin/pip" install "${vllm:-vllm==0.36.0}"
