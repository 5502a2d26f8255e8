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

fail() { echo "install.sh: $*" >&2; exit 1; }

# vLLM takes 11 GB, and EMR's root volume has 10 to 15. So it goes on a data disk, with links under /opt.
links=${INSTALL_LINKS:-/opt} root=${INSTALL_ROOT:-}
free_gb() { df --output=avail --block-size=1G "$1" 2>/dev/null | tail -n 1 | tr -d ' '; }
for folder in /local_disk0 /mnt /opt; do
    [ -z "$root" ] && [ -d "$folder" ] && [ "$(free_gb "$folder")" -ge "${GB_NEEDED:-16}" ] && root=$folder
done
[ -n "$root" ] || fail "None of /local_disk0, /mnt and /opt has ${GB_NEEDED:-16} GB free. Add a disk, or set INSTALL_ROOT."
mkdir -p "$root" "$links"
TMPDIR=$(mktemp -d "$root/install.XXXXXX")
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR PIP_NO_CACHE_DIR=1

if [ -n "${DATABRICKS_RUNTIME_VERSION:-}" ]; then
    python=${PYTHON:-/databricks/python/bin/python}
else
    # python3 is too old on EMR, and recent releases of vLLM need 3.11.
    python=${PYTHON:-$(command -v python3.12 || command -v python3.11 || command -v python3)}
fi

# Triton compiles kernels as vLLM starts.
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include", "posix_prefix"))')
if ! command -v gcc >/dev/null || [ ! -f "$headers/Python.h" ]; then
    version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    if command -v apt-get >/dev/null; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq gcc "python$version-dev"
    else
        "$(command -v dnf || command -v yum)" install -y gcc "python$version-devel"
    fi || fail "Cannot install gcc and the headers of Python $version, which vLLM needs."
fi

environment() {
    # Debian and Ubuntu ship the venv module apart.
    if ! "$python" -m venv "$root/$1" 2>/dev/null; then
        "$python" -m pip install --quiet --target "$TMPDIR/virtualenv" virtualenv
        PYTHONPATH=$TMPDIR/virtualenv "$python" -m virtualenv --quiet --clear "$root/$1"
    fi
    [ "$root" = "$links" ] || ln -sfnT "$root/$1" "$links/$1" || fail "$links/$1 is in the way. Remove it, or set INSTALL_ROOT=$links."
}

if [ -n "${DATABRICKS_RUNTIME_VERSION:-}" ]; then
    # Left to itself, pip would replace the runtime's packages to suit the newest release of one that is missing.
    "$python" -m pip list --format=freeze | grep -iv '^spark.llm.batch==' >"$TMPDIR/runtime.txt"
    "$python" -m pip install --constraint "$TMPDIR/runtime.txt" "${wheel}[documents,matching]"
else
    # Without the [spark] extra: the platform puts its own PySpark on the path.
    environment spark-llm
    "$root/spark-llm/bin/pip" install "${wheel}[documents,matching]"
fi

# From 0.20 on, vLLM's default build is for CUDA 13, which needs driver 580. Both versions are ones that the tests run.
vllm=${VLLM_REQUIREMENT:-$(metadata vllm-requirement)}
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1 || true)
if [ -z "$vllm" ] && [[ $driver =~ ^([0-9]+)\. ]]; then
    [ "${BASH_REMATCH[1]}" -ge 580 ] && vllm=vllm==0.36.0 || vllm=vllm==0.19.1
elif [ -z "$vllm" ]; then
    vllm=vllm==0.19.1
    echo "install.sh: nvidia-smi names no driver, so this takes $vllm, which runs on any from 525 on." \
        "Set VLLM_REQUIREMENT to choose another." >&2
fi
# vLLM pins torch and much else, so it lives apart.
environment vllm
"$root/vllm/bin/pip" install "$vllm"
# Without prebuilt kernels, the first start compiles them for up to ten minutes.
if compgen -G "$root/vllm/lib/*/site-packages/vllm/entrypoints/cli/download_kernels.py" >/dev/null; then
    "$root/vllm/bin/vllm" download-kernels ||
        echo "install.sh: the prebuilt kernels could not be fetched, so vLLM will compile its own as it starts." >&2
fi
