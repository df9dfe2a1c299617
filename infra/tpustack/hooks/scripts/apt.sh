# Arguments: packages. On first boot unattended-upgrades holds the lock, and `update` cannot wait for it by itself.
apt_get() {
  sudo -n env DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l apt-get -y -q -o DPkg::Lock::Timeout=900 \
    -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold "$@"
}
retry 60 apt_get update
retry 3 apt_get install --no-install-recommends --no-upgrade "$@"
