folder=${TPUSTACK_SYSTEM_ROOT:-}/run/tpustack
echo "waiting for tpu.startup_script"
until [ -f "$folder/startup.exit" ]; do sleep 0.2; done
read -r code <"$folder/startup.exit"
if [ "$code" != 0 ]; then
  tail -n 20 "$folder/startup.log"
  echo "tpu.startup_script failed. It runs only at boot: correct it, then run pulumi destroy and pulumi up."
  exit "$code"
fi
