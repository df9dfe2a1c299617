"""No framework: nothing is added to the requirements, and no device is checked."""

from tpustack.hooks.frameworks import Framework

FRAMEWORK = Framework()
