# What the tests need beyond pip. The tests themselves build llama.cpp and fetch a Python for Arm and two agents, outside the checkout.

# A folder whose vocab/ holds llama.cpp's tokenizer vectors.
export SEAMLINE_TEST_DATA="${SEAMLINE_TEST_DATA:-$PWD/../shared/data}"

install_programs() {
  local missing=() pair
  for pair in cmake:cmake c++:g++ make:make chromium:chromium dot:graphviz qemu-aarch64:qemu-user npm:npm; do
    command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  [ -d /usr/share/fonts/truetype/dejavu ] || missing+=(fonts-dejavu-core)
  [ ${#missing[@]} -gt 0 ] || return 0
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}
