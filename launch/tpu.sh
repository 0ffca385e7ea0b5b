#!/usr/bin/env bash
# Train on every TPU core of this VM:   launch/tpu.sh RECIPE [KEY=VALUE ...]
# Rehearse the same path without a TPU: PJRT_DEVICE=CPU CPU_NUM_DEVICES=8 launch/tpu.sh RECIPE
# On a pod, run the same command on every host. PYTHON names the interpreter that has torch-xla.
set -euo pipefail

if [[ $# -eq 0 || $1 == -h || $1 == --help ]]; then
    echo "Usage: $0 RECIPE [KEY=VALUE ...]" >&2
    exit 2
fi

exec "${PYTHON:-python3}" -m dualtrain train "$@" hardware.backend=xla
