"""Times tpustack beside gcloud and a tuned ssh and rsync. docs/performance.md has the method."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for its `support` package
