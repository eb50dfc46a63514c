#!/bin/bash
# Runs tilewise's checks on an Arm build of Python, under qemu-user. Beside the kernels, that takes
# in the choice of the target, the compiler, the prologue and the threads.
#
#     tests/emulated/arm.sh PYTHON FOLDER
#
# It needs qemu-aarch64 and micromamba. PYTHON's pip downloads the wheels into FOLDER.
set -euo pipefail
python=$1 folder=$(realpath --canonicalize-missing "$2")

if [ ! -e "$folder/ready" ]; then
    CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --no-pyc --prefix "$folder/python" \
        --platform linux-aarch64 --channel conda-forge python=3.12 sysroot_linux-aarch64=2.28 libstdcxx
    # This is for tilewise's dependencies; its code comes from src.
    "$python" -m pip install --quiet --upgrade --target "$folder/site" --python-version 3.12 \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 --only-binary=:all: .
    touch "$folder/ready"
fi

export PYTHONPATH=$PWD/src:$folder/site QEMU_LD_PREFIX=$folder/python/aarch64-conda-linux-gnu/sysroot
arm() { qemu-aarch64 -cpu "$1" "$folder/python/bin/python" -m tilewise.cli "${@:2}"; }
arm neoverse-n1 info | grep 'neon ('      # Graviton 2
arm neoverse-v1 info | grep 'neon_bf16 (' # Graviton 3
arm neoverse-v1 check --dtype bfloat16
