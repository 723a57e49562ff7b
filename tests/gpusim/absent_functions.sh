#!/usr/bin/env bash
# Writes the rest of the driver's functions, which libraries need in order to load. Each one fails.
#   absent_functions.sh COMPILER CUDA_HEADER OUTPUT
set -euo pipefail
{
  echo '#include <cstdio>'
  echo 'constexpr int kNotSupported = 801;'
  "$1" -E -x c "$2" | grep -oP '^CUresult\s+\Kcu\w+' | sort -u | sed \
    's/.*/extern "C" [[gnu::weak]] int &() { fputs("gpusim lacks &\\n", stderr); return kNotSupported; }/'
} > "$3"
