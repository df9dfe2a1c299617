"""The Pulumi program: declares the selected stack."""

import tpustack

tpustack.main()
