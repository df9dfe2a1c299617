# Arguments: the Python version, and perhaps a range to fall back on. uv.txt names the uv to install if there is none.
if ! found=$(PATH=${PATH#*:} command -v uv); then
  retry 5 "$TPUSTACK_PYTHON" -m pip install --quiet --upgrade --target "$TPUSTACK_HOME/tools" -r "$STEP/uv.txt" || {
    echo "uv could not be installed. Workers with no public address need network.nat to reach PyPI."
    exit 1
  }
  found=$TPUSTACK_HOME/tools/bin/uv
fi
ln -sfn "$found" "$UV"
rm -rf "$VIRTUAL_ENV"
retry 3 "$UV" venv --no-project --python "$1" "$VIRTUAL_ENV" || {
  [ -n "$2" ] && "$UV" venv --no-project --python "$2" "$VIRTUAL_ENV" && python -V >"$RESULT"
}
