# Arguments: packages.
apt_get() {
  sudo -n env LC_ALL=C DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l apt-get -y -q -o DPkg::Lock::Timeout=900 \
    -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold "$@"
}
# On first boot unattended-upgrades holds the lock, and `update` cannot wait for it by itself. Any other failure is
# left to `install`: images outlive some of the repositories that they list.
update() {
  local said
  said=$(apt_get update 2>&1) || true
  echo "$said"
  [[ $said != *"Could not get lock"* ]]
}
install() { retry 90 update && apt_get install --no-install-recommends --no-upgrade "$@"; }
retry 3 install "$@"
