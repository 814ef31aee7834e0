# Sourced by the other scripts: moves to the repository's root, and installs what is missing.
set -euo pipefail
caller_directory=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PATH:$HOME/.cargo/bin:/usr/sbin"
target=${CARGO_TARGET_DIR:-$PWD/target}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/agemem
export AGEMEM_MODULE=$target/release/libagemem.so
other_servers=(redis-server=8 valkey-server=9)

exit_with_error() {
    echo "$*" >&2
    exit 1
}

# Whether the files of a Debian package are installed, by whatever package.
has_package() {
    case $1 in
        build-essential) command -v cc ;;
        libclang-dev) [[ -n $(find /usr/lib /usr/lib64 "${LIBCLANG_PATH:-/usr/lib}" -maxdepth 3 -name "libclang[.-]*so*" ! -name "*-cpp*") ]] ;;
        libssl-dev) [[ -e /usr/include/openssl/ssl.h ]] ;;
        postgresql) command -v initdb || ls /usr/lib/postgresql/*/bin/initdb ;;
        python3-venv) python3 -c 'import ensurepip' ;;
        *) command -v "$1" ;;
    esac
}

# Installs those of these packages that are missing, without starting their services.
require_packages() {
    local missing=() package root=()
    for package in "$@"; do
        has_package "$package" &>/dev/null || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || root=(sudo)
    command -v apt-get >/dev/null && command -v "${root[0]:-env}" >/dev/null ||
        exit_with_error "Install these, by their Debian names, and run this again: ${missing[*]}"
    echo "Installing ${missing[*]}" >&2
    "${root[@]}" bash -ec '
        policy=/usr/sbin/policy-rc.d
        if [[ ! -e $policy ]]; then
            trap "rm -f $policy" EXIT
            printf "#!/bin/sh\nexit 101\n" >$policy && chmod +x $policy
        fi
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
    ' apt "${missing[@]}" >&2
}

build_release() {
    command -v cargo >/dev/null || exit_with_error "Install Rust 1.100 or later with rustup, and run this again."
    require_packages build-essential libclang-dev libssl-dev pkg-config python3
    cargo build --release --locked --workspace
}

# Prints the path of a server from conda-forge: install_conda_server NAME=VERSION [PROGRAM]
install_conda_server() {
    local prefix=$cache/${1/=/-}
    local program=$prefix/bin/${2:-${1%=*}}
    if [[ ! -x $program ]]; then
        command -v micromamba >/dev/null || exit_with_error "Install micromamba, which fetches $1, and run this again."
        micromamba create -q -y -p "$prefix" -c conda-forge "$1" >&2
    fi
    echo "$program"
}

# Enters a virtual environment that has the development tools.
activate_python_tools() {
    require_packages python3-venv
    [[ -x $cache/venv/bin/pip ]] || python3 -m venv "$cache/venv"
    source "$cache/venv/bin/activate"
    pip install -q 'pip>=25.1'
    pip install -q --group dev
}

# Builds the wheel and installs it. Its own target directory keeps it from outdating the main build.
install_wheel() {
    activate_python_tools
    rm -rf "$target/wheel/dist"
    maturin build -q --locked --auditwheel skip --target-dir "$target/wheel" --out "$target/wheel/dist"
    pip install -q --force-reinstall --no-deps "$target"/wheel/dist/agemem-*.whl
}

# Runs the lab from the caller's directory, so that relative paths work.
run_lab() {
    (cd "$caller_directory" && exec "$target/release/agemem-lab" "$@")
}
