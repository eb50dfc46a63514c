#!/bin/bash
# Runs tilewise's checks and its threads' tests on Windows builds of Python and torch, under Wine.
#
#     tests/emulated/windows.sh PYTHON FOLDER
#
# It needs wine and micromamba. PYTHON's pip downloads the wheels, and FOLDER keeps about 2 GB.
set -euo pipefail
python=$1 folder=$(realpath --canonicalize-missing "$2")

if [ ! -e "$folder/ready" ]; then
    micromamba create --yes --quiet --prefix "$folder/python" --platform win-64 \
        --channel conda-forge python=3.12
    install=("$python" -m pip install --quiet --upgrade --target "$folder/site"
        --platform win_amd64 --python-version 3.12 --only-binary=:all:)
    # pip would pick torch's dependencies for Linux, so they are listed here.
    "${install[@]}" --no-deps torch==2.13.0
    "${install[@]}" filelock fsspec jinja2 networkx setuptools sympy typing-extensions
    "${install[@]}" . colorama pytest # for tilewise's dependencies; its code comes from src
    rm --force "$folder/python/DLLs/_wmi.pyd" # Wine lacks the queries that `platform` makes with it
    touch "$folder/ready"
fi

export WINEPREFIX=$folder/prefix WINEDEBUG=-all PYTHONPATH="Z:$PWD/src;Z:$folder/site"
export WINEDLLOVERRIDES="ucrtbase=n,b" # Wine's own C library lacks functions that NumPy calls
export KMP_AFFINITY=disabled           # Intel's OpenMP cannot read Wine's processor topology
# Python refuses some kinds of file as its standard streams under Wine, but never a pipe.
windows() { true | wine "$folder/python/python.exe" "$@" 2>&1 | cat; }
windows -m tilewise.cli check
windows -m pytest --noconftest -p no:cacheprovider tests/cpu/test_openmp.py
