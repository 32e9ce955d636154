# shellcheck shell=bash
# Gets the tools that checks and tests need. They go to a cache, so that no service is installed.

readonly cache=${XDG_CACHE_HOME:-$HOME/.cache}/watchd

say() { echo "${0##*/}: $*" >&2; }
fail() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# from_conda NAME PACKAGE...: puts the packages' commands on PATH.
from_conda() {
  local prefix=$cache/$1
  shift
  if [[ ! -e $prefix/.complete ]]; then
    has micromamba || fail "micromamba is missing, and is needed to get $*"
    say "installing conda-forge's $* into $prefix"
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
    touch "$prefix/.complete"
  fi
  PATH=$prefix/bin:$PATH
}

# from_pypi NAME PACKAGE...: puts a Python that has the packages on PATH.
from_pypi() {
  local prefix=$cache/$1
  shift
  if [[ ! -e $prefix/.complete ]]; then
    say "installing PyPI's $* into $prefix"
    python3 -m venv --clear "$prefix" || fail "Python 3.11 or later is needed, with its venv module"
    "$prefix/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@" >&2
    touch "$prefix/.complete"
  fi
  PATH=$prefix/bin:$PATH
}

# from_go NAME MODULE@VERSION: builds the module's command, and puts it on PATH.
from_go() {
  local prefix=$cache/$1
  if [[ ! -e $prefix/.complete ]]; then
    say "building $2 into $prefix"
    CGO_ENABLED=0 GOBIN=$prefix/bin go install "$2"
    touch "$prefix/.complete"
  fi
  PATH=$prefix/bin:$PATH
}

# from_debian NAME PACKAGE...: unpacks the packages, and puts their commands on PATH.
from_debian() {
  local prefix=$cache/$1 archive
  shift
  if [[ ! -e $prefix/.complete ]]; then
    has apt-get || fail "apt-get is missing, and is needed to get $*"
    say "unpacking Debian's $* into $prefix"
    rm -rf "$prefix"
    mkdir -p "$prefix"
    (
      cd "$prefix" || exit
      apt-get download -qq "$@" 2>/dev/null || { as_root apt-get update -qq && apt-get download -qq "$@"; }
    )
    for archive in "$prefix"/*.deb; do
      dpkg --extract "$archive" "$prefix"
      rm "$archive"
    done
    touch "$prefix/.complete"
  fi
  PATH=$prefix/usr/bin:$prefix/usr/sbin:$PATH
}

# from_maven NAME FOLDER: gets the jars that FOLDER/pom.xml lists, and sets `jars` to their folder.
from_maven() {
  jars=$cache/$1-$(cat "$2"/* | cksum | cut -d' ' -f1)
  mkdir -p "$cache"
  # Tests run side by side.
  exec 9>"$jars.lock"
  ! has flock || flock 9
  if ! has mvn || ! has javac; then
    from_conda maven-3 maven=3 openjdk=21
  fi
  if [[ ! -e $jars/.complete ]]; then
    say "getting Maven Central's $1 into $jars"
    mvn --quiet --batch-mode --file "$2/pom.xml" dependency:copy-dependencies -DoutputDirectory="$jars" >&2
    touch "$jars/.complete"
  fi
  exec 9>&-
}

# install_missing COMMAND:PACKAGE...: for commands that need libraries, and start no service.
install_missing() {
  local pair packages=()
  for pair in "$@"; do
    has "${pair%:*}" || packages+=("${pair#*:}")
  done
  ((${#packages[@]})) || return 0
  has apt-get || fail "please install: ${packages[*]}"
  say "installing with apt-get: ${packages[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${packages[@]}"
}

get_helm() {
  has helm || from_conda helm-3.19.0 kubernetes-helm=3.19.0
}
