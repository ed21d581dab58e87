#!/usr/bin/env bash
# Usage: on_gpu.sh PROGRAM [memcheck|racecheck|synccheck|initcheck] [GoogleTest's flags]
# Runs eaves_tests on the GPU in parallel shards, since the references on the host take most of the time.
set -uo pipefail

command=("$1")
shift
targets=(gpu gpu_graph)
if [[ ${1:-} == *check ]]; then
  # A call asks for its thread's context, and the driver reports an error where there is none yet.
  command=(compute-sanitizer --tool "$1" --error-exitcode 1 --print-limit 5 --report-api-errors no "${command[@]}")
  shift
  targets=(gpu)
  export EAVES_TEST_EFFORT=${EAVES_TEST_EFFORT:-0.25} EAVES_TEST_ELEMENTS=${EAVES_TEST_ELEMENTS:-262144}
fi

shards=${SHARDS:-4}
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
declare -A jobs
for target in "${targets[@]}"; do
  for ((shard = 0; shard < shards; ++shard)); do
    GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard \
      "${command[@]}" "$target" --gtest_brief=1 "$@" >"$logs/$target.$shard" 2>&1 &
    jobs[$target.$shard]=$!
  done
done

status=0
for job in "${!jobs[@]}"; do
  wait "${jobs[$job]}" || status=$?
  sed "s/^/$job: /" "$logs/$job"
done
exit "$status"
