"""With this folder on PYTHONPATH, any Python program runs on the simulated GPUs."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from simulator import process

process.install()
