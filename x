#!/usr/bin/env bash
# Installs the pinned toolchain where it is missing, then runs a task or any command inside it.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: ./x TASK [ARGUMENTS]

  train      the quick start: train on handwritten digits with two ranks
  build      build the optimized binaries
  which      print the path of the binary that `build` made
  test       run every test; arguments go to pytest and select end-to-end tests alone
  lint       rustfmt, clippy, ruff and mypy
  roundpen   build, then run the binary in the current folder
  python     Python, with PyTorch, the roundpen package and the tests' packages

Any other command, such as cargo, runs inside the toolchain. The toolchain and the build live in
$ROUNDPEN_HOME (default: ~/.cache/roundpen), so that every checkout shares them.
TEXT
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
home=${ROUNDPEN_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/roundpen}
toolchain=$home/toolchain
envs=$toolchain/.pixi/envs
export CARGO_TARGET_DIR=$home/target
binary=$CARGO_TARGET_DIR/release/roundpen

# Makes one environment match pixi.toml.
install() {
  local name=$1 pixi=$home/pixi/bin/pixi
  cmp -s "$root/pixi.toml" "$toolchain/$name.installed" && return
  echo "x: installing the $name tools in $toolchain" >&2
  mkdir -p "$toolchain"
  if [[ ! -x $pixi ]]; then
    pixi=$(command -v pixi) || {
      pixi=$home/pixi/bin/pixi
      python3 "$root/tools/install_pixi.py" "$home/pixi"
    }
  fi
  cp "$root/pixi.toml" "$root/tools/conda-pypi-map.json" "$toolchain/"
  "$pixi" install --manifest-path "$toolchain/pixi.toml" --environment "$name"
  cp "$root/pixi.toml" "$toolchain/$name.installed"
} >&2

use_build_tools() {
  install build
  local prefix=$envs/build
  export PATH=$prefix/bin:$PATH LIBTORCH=$prefix
  export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
  export AR=$prefix/bin/x86_64-conda-linux-gnu-ar
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$CC
  export PYTHONPATH=$root/host/python${PYTHONPATH:+:$PYTHONPATH}
}

use_test_tools() {
  install test
  export PATH=$envs/test/bin:$PATH ROUNDPEN_BIN=$binary
}

# Cargo judges our own crates by file times, which say nothing about another checkout's files.
claim_target() {
  local owner=$CARGO_TARGET_DIR/checkout
  [[ -f $owner && $(<"$owner") == "$root" ]] && return
  mkdir -p "$CARGO_TARGET_DIR"
  find "$CARGO_TARGET_DIR" -maxdepth 5 -path '*/.fingerprint/roundpen*' -prune -exec rm -rf {} +
  echo "$root" >"$owner"
}

build() {
  claim_target
  (cd "$root" && cargo build --release --locked --workspace --bins "$@")
} >&2

task=${1:-help}
shift || true
case $task in
  help | -h | --help) usage; exit ;;
  which) echo "$binary"; exit ;;
esac

use_build_tools
case $task in
  build) build "$@" ;;
  roundpen)
    if [[ -x $binary ]]; then build --quiet; else build; fi
    exec "$binary" "$@"
    ;;
  train)
    build
    cd "$root"
    python examples/digits/prepare.py
    run=1
    while [[ -e runs/digits-$run ]]; do run=$((run + 1)); done
    exec "$binary" train examples/digits/run.toml --out "runs/digits-$run" "$@"
    ;;
  test)
    use_test_tools
    build
    cd "$root"
    if (($# == 0)); then
      cargo test --release --locked --workspace
      cargo test --locked --manifest-path plugins/Cargo.toml --workspace
    fi
    exec python -m pytest "$@"
    ;;
  lint)
    use_test_tools
    claim_target
    cd "$root"
    for manifest in Cargo.toml plugins/Cargo.toml; do
      cargo fmt --manifest-path "$manifest" --all --check
      cargo clippy --release --locked --manifest-path "$manifest" --workspace --all-targets -- -D warnings
    done
    ruff check .
    ruff format --check .
    mypy
    ;;
  cargo) claim_target; exec cargo "$@" ;;
  *) use_test_tools; exec "$task" "$@" ;;
esac
