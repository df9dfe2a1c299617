# Arguments: the image, how often to try, and a registry to log in to or nothing. Writes IMAGE@DIGEST to $RESULT.
docker=$TPUSTACK_HOME/docker
if docker info >/dev/null; then engine=docker; else engine="sudo -n docker"; fi
printf '#!/bin/sh\nexec %s "$@"\n' "$engine" >"$docker"
chmod 700 "$docker"
pull() {
  if [ -n "$2" ]; then
    "$TPUSTACK_PYTHON" -IS "$TPUSTACK_AGENT" token | "$docker" login -u oauth2accesstoken --password-stdin "$2" || return
  fi
  "$docker" pull "$1"
}
retry "$2" pull "$1" "$3"
"$docker" image inspect --format '{{range .RepoDigests}}{{println .}}{{end}}' "$1" >"$RESULT"
