# Goes before every step. $STEP is the step's folder, and what it writes to $RESULT goes back to the client.
UV=${UV:-$TPUSTACK_HOME/uv}

# retry COUNT COMMAND...: a new NAT or grant takes a while to work.
retry() {
  local left=$1
  shift
  until "$@"; do
    [ $((left -= 1)) -gt 0 ] || return
    sleep "$TPUSTACK_POLL"
  done
}
