#!/usr/bin/env bash
# build.sh PYTHON: compile the simulated GPU against that Python's torch, into its environment.
set -e
read -r torch prefix < <("$1" -c 'import importlib.util as u, sys; print(*u.find_spec("torch").submodule_search_locations, sys.prefix)')
g++ -std=c++20 -O1 -shared -fPIC -I"$torch/include" -I"$torch/include/torch/csrc/api/include" "$(dirname "$0")/backend.cpp" \
    -L"$torch/lib" -lc10 -ltorch_cpu -Wl,-rpath,"$torch/lib" -o "$prefix/libfakecuda.so"
