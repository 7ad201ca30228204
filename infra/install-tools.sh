#!/usr/bin/env bash
# Installs the tools that `make check-infra` needs into the directory $1: about 1 GB, from conda-forge and Debian.
set -euo pipefail
command -v micromamba >/dev/null || { echo "the infrastructure checks need micromamba on the PATH" >&2; exit 1; }
tools_directory=$(realpath -m "$1")
rm -rf "$tools_directory"
micromamba create --yes --quiet --prefix "$tools_directory" --override-channels --channel conda-forge \
    opentofu=1.11 terraform-provider-google=7 kubernetes-helm=4 kubernetes-server=1.34 kubernetes-client=1.34 etcd

# conda-forge's Prometheus lacks promtool.
if promtool=$(command -v promtool); then
    ln -s "$promtool" "$tools_directory/bin/promtool"
else
    cd "$tools_directory"
    mkdir -p apt/partial
    apt=(apt-get -qq -o "Dir::State::Lists=$tools_directory/apt" -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" download prometheus
    dpkg -x prometheus_*.deb debian
    mv debian/usr/bin/promtool bin/
    rm -r apt debian prometheus_*.deb
fi
