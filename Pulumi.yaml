name: tpustack
description: Training on Google Cloud TPUs
runtime:
  name: python
  options: {toolchain: pip, virtualenv: .venv}
main: infra/
stackConfigDir: stacks
plugins:
  providers:
    - {name: tpustack, path: .venv/bin}
    # Only `target: local` asks for this version. Real stacks get Pulumi's own gcp plugin.
    - {name: gcp, version: 0.0.1-rehearsal, path: infra/plugins/gcp}
config:
  # A default provider would copy all of tpustack:*, secrets too, into the state.
  pulumi:disable-default-providers: {value: [gcp, tpustack]}
