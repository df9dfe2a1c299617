# Arguments: a project file or nothing, then packages to leave out of a uv.lock.
project=$1
shift
if [[ $project == *pyproject.toml && -f ${project%/*}/uv.lock ]]; then
  UV_PROJECT_ENVIRONMENT=$VIRTUAL_ENV "$UV" sync --frozen --no-dev --python "$VIRTUAL_ENV/bin/python" \
    --project "${project%/*}" "${@/#/--no-install-package=}"
  "$UV" pip install --no-deps -r - <"$STEP/lock.txt"
else
  "$UV" pip sync - <"$STEP/lock.txt"
fi
# A .pth file runs in every interpreter of the environment, whatever PYTHONPATH says.
site=$(echo "$VIRTUAL_ENV"/lib/python3*/site-packages)
cp "$STEP/hook.py" "$site/tpustack_hook.py"
echo "import tpustack_hook" >"$site/tpustack_hook.pth"
python "$STEP/finish.py"
