#!/usr/bin/env bash
# Installs the pinned toolchain where it is missing, then runs a task or any command inside it.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: ./x TASK [ARGUMENTS]

  train         the quick start: train on handwritten digits with two ranks
  build         build the optimized binaries, for CUDA too where there is an NVIDIA driver
                (ROUNDPEN_CUDA=1 or 0 decides otherwise)
  which         print the path of the binary that `build` made
  roundpen      build, then run the binary in the current folder
  python        build, then run Python with PyTorch, the roundpen package and the tests' packages
  lint          rustfmt, clippy, rustdoc, ruff and mypy
  test          run the tests; arguments go to pytest, and select end-to-end tests alone
  test-all      what `test` leaves out: slow tests, every torch version, the installs, the GPU
                bundle's rehearsal and, which need root, the network and SLURM tests
  test-gpu      the tests that need a GPU
  test-network  as root: two nodes in network namespaces, and a cut link
  test-slurm    as root: the manual's batch script on a real SLURM, on loopback
  check-cuda    make the CUDA build, and try it as far as a machine without a GPU can
  bench         compare speed and memory with the Python trainers
  package       build the wheel, in dist/; --torch VERSION... limits it to some torch versions
  gpu-bundle    build one file that tests and benchmarks a GPU with only Python and PyTorch
  check-install install from the wheel and from a git URL, and train with each

Any other command, such as cargo, runs inside the toolchain. The toolchain and the build live in
$ROUNDPEN_HOME (default: ~/.cache/roundpen), so that every checkout shares them.
TEXT
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
home=${ROUNDPEN_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/roundpen}
toolchain=$home/toolchain
envs=$toolchain/.pixi/envs
export ROUNDPEN_HOME=$home CARGO_TARGET_DIR=$home/target ROUNDPEN_BRIDGE=$home/bridge
host=(--release --locked --workspace --features roundpen/shared-bridge)
plugins=(--manifest-path plugins/Cargo.toml --target-dir "$CARGO_TARGET_DIR/plugins")
built=$CARGO_TARGET_DIR/release/roundpen

task=${1:-help}
shift || true
cuda=${ROUNDPEN_CUDA:-$([[ -e /proc/driver/nvidia/version || -e /dev/dxg ]] && echo 1 || echo 0)}
case $task in
  test | test-all | bench | package | gpu-bundle | check-install) cuda=0 ;;
  test-gpu | check-cuda) cuda=1 ;;
esac
if [[ $cuda == 1 ]]; then binary=$home/cuda/bin/roundpen; else binary=$built; fi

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
  export ROUNDPEN_USER_PATH=${ROUNDPEN_USER_PATH:-$PATH}
  export PATH=$prefix/bin:$PATH LIBTORCH=$prefix
  export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
  export AR=$prefix/bin/x86_64-conda-linux-gnu-ar
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$CC
  # Otherwise pyo3 searches PATH, and is built again whenever that changes.
  export PYO3_PYTHON=$prefix/bin/python
  export PYTHONPATH=$root/host/python${PYTHONPATH:+:$PYTHONPATH}
}

use_test_tools() {
  install test
  export PATH=$envs/test/bin:$PATH ROUNDPEN_BIN=$binary
  # The packages come without bytecode, and compiling it anew costs each process seconds.
  unset PYTHONDONTWRITEBYTECODE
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
  python "$root/tools/bridge.py" "$ROUNDPEN_BRIDGE"
  # With the examples, dependencies get the features that tests need, and so are built only once.
  (cd "$root" && cargo build "${host[@]}" --lib --bins --examples "$@")
  if [[ $cuda == 1 ]]; then python "$root/tools/cuda.py" build "$built" "$home/cuda"; fi
} >&2

case $task in
  help | -h | --help) usage; exit ;;
  which) echo "$binary"; exit ;;
esac

use_build_tools
case $task in
  build) build "$@" ;;
  roundpen)
    if [[ -x $binary ]]; then build --quiet; else build; fi
    # Plugins in Python and JavaScript are built with the tests' tools.
    if [[ ${1:-} == plugin && ${2:-} == build ]]; then
      install test
      PATH=$PATH:$envs/test/bin
    fi
    # A run file that names Python code gets the tests' packages, once those are installed.
    if [[ -x $envs/test/bin/python ]]; then
      export ROUNDPEN_PYTHON=${ROUNDPEN_PYTHON:-$envs/test/bin/python}
    fi
    if [[ $cuda == 1 ]]; then PYTHONPATH=$home/cuda/packages:$PYTHONPATH; fi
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
    install mpich
    build
    cd "$root"
    if (($# == 0)); then
      cargo test "${host[@]}"
      cargo test --locked --workspace "${plugins[@]}"
    fi
    exec python -m pytest --numprocesses 2 --dist loadfile "$@"
    ;;
  test-all)
    use_test_tools
    install mpich
    build
    cd "$root"
    python -m pytest --numprocesses 2 --dist loadfile -m slow
    python tools/cuda.py check "$built" "$home/cuda"
    wheel=$(python tools/package.py "$binary")
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    oldest=$(python tools/pypi_torch.py "$scratch/venv" "torch==2.11.*")
    python tools/gpu_bundle.py "$wheel" --rehearse "$oldest" --hide "$root" "$home"
    python tools/check_install.py "$wheel"
    python -m pytest tests/network tests/slurm
    ;;
  test-gpu | test-network | test-slurm)
    use_test_tools
    if [[ $task == test-slurm ]]; then install mpich; fi
    build
    cd "$root"
    # The tests compare with eager PyTorch on the same device, so Python needs the CUDA build too.
    if [[ $cuda == 1 ]]; then PYTHONPATH=$home/cuda/packages:$PYTHONPATH; fi
    exec python -m pytest "tests/${task#test-}" "$@"
    ;;
  check-cuda)
    build
    exec python "$root/tools/cuda.py" check "$built" "$home/cuda"
    ;;
  bench)
    use_test_tools
    build
    exec python "$root/bench/loop/compare.py" "$@"
    ;;
  package)
    build
    exec python "$root/tools/package.py" "$binary" "$@"
    ;;
  gpu-bundle | check-install)
    build
    wheel=$(python "$root/tools/package.py" "$binary")
    exec python "$root/tools/${task//-/_}.py" "$wheel" "$@"
    ;;
  lint)
    use_test_tools
    claim_target
    cd "$root"
    cargo fmt --all --check
    cargo fmt --all --check --manifest-path plugins/Cargo.toml
    cargo clippy "${host[@]}" --all-targets -- -D warnings
    cargo clippy --release --locked --workspace --all-targets "${plugins[@]}" -- -D warnings
    RUSTDOCFLAGS="-D warnings" cargo doc "${host[@]}" --no-deps
    RUSTDOCFLAGS="-D warnings" cargo doc --release --locked --workspace --no-deps "${plugins[@]}"
    ruff check .
    ruff format --check .
    mypy
    ;;
  python)
    use_test_tools
    if [[ -x $binary ]]; then build --quiet; else build; fi
    if [[ $cuda == 1 ]]; then PYTHONPATH=$home/cuda/packages:$PYTHONPATH; fi
    exec python "$@"
    ;;
  cargo) claim_target; exec cargo "$@" ;;
  *) use_test_tools; exec "$task" "$@" ;;
esac
