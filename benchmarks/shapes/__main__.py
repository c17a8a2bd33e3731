"""GGUF files with a published model's exact shapes and quant mix, but not its weights. llama.cpp opens them too.

python -m benchmarks.shapes qwq-32b Q4_K_M out.gguf              # all-zero weights: a sparse file, for planning
python -m benchmarks.shapes llama-3.2-1b Q4_K_M out.gguf --fill  # seeded random weights, for timing
"""

import argparse

from . import MIXES, SHAPES, write_shape

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", choices=SHAPES)
parser.add_argument("mix", type=str.upper, choices=MIXES)
parser.add_argument("path")
parser.add_argument("--fill", action="store_true", help="write random weights")
arguments = parser.parse_args()
write_shape(arguments.model, arguments.mix, arguments.path, arguments.fill)
