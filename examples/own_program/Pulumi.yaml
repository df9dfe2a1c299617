name: own-program
description: tpustack as one component of a Pulumi program
runtime:
  name: python
  options: {toolchain: pip, virtualenv: .venv}
main: infra/
plugins:
  providers:
    - {name: tpustack, path: .venv/bin}
    # Only `target: local` needs this line and its folder.
    - {name: gcp, version: 0.0.1-rehearsal, path: infra/plugins/gcp}
