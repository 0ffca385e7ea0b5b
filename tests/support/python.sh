#!/usr/bin/env bash
# The PYTHON that tests give launch/tpu.sh: it runs the module $ENTRY in place of dualtrain.
[[ $1 == -m && $2 == dualtrain ]] || exit 64
exec "$REAL_PYTHON" -m "$ENTRY" "${@:3}"
