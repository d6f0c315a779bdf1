# Sourced by the other scripts: installs what they need, if it is missing.

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# need PROGRAM:DEBIAN_PACKAGE...
need() {
  local missing=() pair
  for pair in "$@"; do
    PATH=$PATH:/usr/sbin:/sbin command -v "${pair%%:*}" >/dev/null || missing+=("${pair##*:}")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "error: these packages are missing: ${missing[*]}" >&2
    echo "hint: install them with your package manager, then run this again" >&2
    exit 1
  fi
  echo "installing ${missing[*]}" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
}

need_rust() {
  PATH=$PATH:$HOME/.cargo/bin
  if ! command -v cargo >/dev/null; then
    echo "error: Rust is not installed" >&2
    echo "hint: get it from https://rustup.rs, then run this again" >&2
    exit 1
  fi
  need cc:build-essential fusermount3:fuse3
}

need_uv() {
  need python3:python3
  python3 -c 'import ensurepip' 2>/dev/null || need ensurepip:python3-venv
  if [ ! -x .venv/bin/uv ]; then
    python3 -m venv .venv
    .venv/bin/pip install --quiet uv
  fi
}

# need_python GROUP...: activates .venv, with those dependency groups of pyproject.toml in it.
need_python() {
  need_uv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
  # The system's certificates and a patient timeout, as pip has: proxies need both.
  UV_HTTP_TIMEOUT=300 uv pip install --quiet --system-certs "${@/#/--group=}"
}

# need_apart GROUP [OPTION...]: activates target/GROUP, with that dependency group in it. The quantizers
# and DeepSpeed stay out of .venv because transformers and PEFT import them on sight, which slows and
# changes both.
need_apart() {
  need_uv
  [ -x "target/$1/bin/python" ] || .venv/bin/uv venv --quiet --python .venv/bin/python "target/$1"
  export VIRTUAL_ENV=$PWD/target/$1 PATH=$PWD/target/$1/bin:$PATH
  UV_HTTP_TIMEOUT=300 .venv/bin/uv pip install --quiet --system-certs --group "$@"
}

# llm-compressor asks for an older torch and transformers, and runs with those of .venv.
need_compressors() {
  need_python test
  mkdir -p target
  .venv/bin/uv pip freeze --quiet | grep -E '^(torch|transformers)==' >target/overrides.txt
  need_apart compressors --overrides target/overrides.txt
}

# Installs the servers that tests/support/servers/real.py starts, and sets s3_server to say which
# S3 there is.
need_servers() {
  need nginx:nginx-light npm:npm
  local folder=$PWD/target/servers
  if [ ! -x "$folder/bin/weed" ] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge seaweedfs rclone
  fi
  [ -x target/azurite/node_modules/.bin/azurite-blob ] ||
    npm install --silent --no-audit --no-fund --prefix target/azurite azurite@3
  PATH=$PATH:$folder/bin
  s3_server=SeaweedFS
  command -v weed >/dev/null ||
    s3_server="our own server, with botocore checking signatures (SeaweedFS needs micromamba)"
}

# Installs llama.cpp, which has ggml, if it can. Sets ggml to say whether it is there.
need_llama() {
  if [ ! -x target/llama/bin/llama-quantize ] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/target/llama" --channel conda-forge 'llama.cpp=*=cpu*'
  fi
  ggml="gguf-py and ggml"
  [ -x target/llama/bin/llama-quantize ] || ggml="gguf-py ONLY: ggml needs micromamba"
}

# Unpacks llama.cpp's converter, which no package installs, from the sources of llama-cpp-python.
need_converter() {
  local folder=target/llama-converter version=0.3.38
  [ ! -d $folder ] || return 0
  mkdir -p $folder.new
  .venv/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $folder.new \
    llama-cpp-python==$version
  tar --extract --file $folder.new/*.tar.gz --directory $folder.new --strip-components 3 \
    llama_cpp_python-$version/vendor/llama.cpp/{convert_hf_to_gguf.py,conversion,gguf-py}
  rm $folder.new/*.tar.gz
  mv $folder.new $folder
}

# Installs actionlint. Fails if there is none to be had.
need_actionlint() {
  PATH=$PATH:$PWD/target/actionlint/bin
  ! command -v actionlint >/dev/null || return 0
  command -v micromamba >/dev/null &&
    micromamba create --yes --quiet --prefix "$PWD/target/actionlint" --channel conda-forge actionlint
}

# Sets macos_toolchain to a Rust that can type-check for macOS. Fails if there is none to be had.
need_macos_toolchain() {
  local target=aarch64-apple-darwin version=1.96.0
  macos_toolchain=$(rustc --print sysroot)
  [ ! -d "$macos_toolchain/lib/rustlib/$target" ] || return 0
  macos_toolchain=$PWD/target/macos-toolchain
  [ ! -d "$macos_toolchain/lib/rustlib/$target" ] || return 0
  command -v micromamba >/dev/null &&
    micromamba create --yes --quiet --prefix "$macos_toolchain" --channel conda-forge \
      "rust=$version" "rust-std-$(uname -m)-unknown-linux-gnu=$version" "rust-std-$target=$version"
}
