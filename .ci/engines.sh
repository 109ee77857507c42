# What .ci/vllm and .ci/sglang share. Each sources it in the repository's root.
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTEST_ADDOPTS= OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
started=()

# install FOLDER REQUIREMENT...: starts installing into a folder of its own.
install() {
    pip install --quiet --no-compile --no-warn-conflicts --target "$site/$1" "${@:2}" &
    started+=($!)
}

# check VERSION ARGUMENT...: starts pytest, in one process because importing an engine takes longer than most tests.
check() {
    (
        export PYTHONPATH=$site/$1:$site/heavy:$site/light${PYTHONPATH:+:$PYTHONPATH}
        pytest --basetemp "$site/tmp-$1" "${@:2}" 2>&1 | sed "s/^/${0##*/} $1: /"
    ) &
    started+=($!)
}

# Waits for all that was started, and fails if any of it did.
finish() {
    local each status=0
    for each in "${started[@]}"; do wait "$each" || status=1; done
    started=()
    return $status
}
