"""Draws docs/decode.svg. Usage: benchmarks/run.sh gpu formats | python3 benchmarks/plot.py docs/decode.svg"""

import re
import sys
from collections import defaultdict

from matplotlib import rc_context
from matplotlib.figure import Figure

ROW = re.compile(r"(\S+) (default|packed|fp8|int8|int4) +[\d.]+ ms, ([\d.]+)x the peer")


def main() -> None:
    speedups: dict[str, dict[str, float]] = defaultdict(dict)
    for shape, weights, speedup in ROW.findall(sys.stdin.read()):
        speedups[shape][weights] = float(speedup)
    if not speedups:
        sys.exit("plot.py: the input has no row of `benchmarks/run.sh gpu formats`")
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    panels = figure.subplots(1, len(speedups), sharex=True, squeeze=False)[0]
    for panel, (shape, rows) in zip(panels, speedups.items(), strict=True):
        panel.bar_label(panel.barh(list(rows), list(rows.values())), fmt="%.2f", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.set_title(shape)
    figure.supxlabel("Speed of one sequence, as a multiple of compiled PyTorch's in bf16", fontsize="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "stagecraft"}):
        figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
