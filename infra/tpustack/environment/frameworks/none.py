"""No framework: nothing is added to the requirements, and no device is checked."""

from tpustack.environment.frameworks import Framework

FRAMEWORK = Framework()
