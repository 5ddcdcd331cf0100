# Installs tools under .tools/, each once. Source it from the repository's root.

tools=$PWD/.tools

require() {
  "${@:2}" >/dev/null 2>&1 || { echo "error: $1 is needed, and \`${*:2}\` failed" >&2; exit 1; }
}

# once NAME COMMAND...: runs a command that fills .tools/NAME, unless the same command has already finished there.
once() {
  local folder=$tools/$1 stamp="${*:2}"
  [[ -f $folder/.done && $(<"$folder/.done") == "$stamp" ]] && return
  echo "setting up .tools/$1" >&2
  rm -rf "$folder"
  mkdir -p "$tools"
  "${@:2}"
  echo "$stamp" >"$folder/.done"
}

# wheels NAME REQUIREMENT...: installs Python packages in .tools/NAME.
wheels() {
  require "Python 3.10 or later with pip" python3 -m pip --version
  PIP_ROOT_USER_ACTION=ignore once "$1" \
    python3 -m pip install --quiet --disable-pip-version-check --only-binary :all: --target "$tools/$1" "${@:2}"
}

# conda_packages NAME PACKAGE...: installs packages of conda-forge in .tools/NAME.
conda_packages() {
  wheels rattler 'py-rattler==0.30.*'
  once "$1" env PYTHONPATH="$tools/rattler" python3 scripts/conda_install.py "$tools/$1" "${@:2}"
}

# NVRTC and its headers, in .tools/cuda12 and .tools/cuda13.
install_nvrtc() {
  wheels cuda12 nvidia-cuda-{nvrtc,runtime,cccl,nvcc}-cu12'==12.9.*'
  wheels cuda13 nvidia-cuda-{nvrtc,runtime,cccl,crt}'==13.0.*'
}

# Makes a recent lavapipe the only Vulkan adapter. The one in Debian 12 crashes on our SPIR-V.
use_lavapipe() {
  conda_packages lavapipe 'mesa-lavapipe 26.2.*' 'libvulkan-loader 1.4.*'
  # Only the loader, and the runtimes that the driver needs, may shadow the system's libraries.
  mkdir -p "$tools/lavapipe/shadow"
  ln -sf ../lib/{libvulkan.so.1,libstdc++.so.6,libgcc_s.so.1} "$tools/lavapipe/shadow"
  export LD_LIBRARY_PATH=$tools/lavapipe/shadow${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export VK_DRIVER_FILES=$tools/lavapipe/share/vulkan/icd.d
}

# Puts a Python first on the path that has PyTorch for the CPU, the tools, and what the tests and scripts import.
# PyTorch is conda-forge's, since PyPI's brings gigabytes of CUDA.
use_python() {
  conda_packages torch 'python 3.12.*' pip 'pytorch-cpu 2.13.*'
  export PATH=$tools/torch/bin:$PATH
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --only-binary :all: \
    'maturin==1.17.*' 'pytest==9.2.*' 'ruff==0.17.*' 'mypy==2.4.*' 'transformers==5.27.*' 'gguf==0.19.*' \
    'py-rattler==0.30.*' numpy
}
