"""How long `byheart --help` takes, beside an empty Python program.

python benchmarks/startup.py
"""

import statistics
import subprocess
import sys
import time

COMMANDS = {"python": ["-c", "pass"], "byheart --help": ["-m", "byheart", "--help"]}

seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
for _ in range(21):
    for name, arguments in COMMANDS.items():
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        seconds[name].append(time.perf_counter() - start)
for name, times in seconds.items():
    print(f"{name}: median {statistics.median(times):.3f} s, slowest {max(times):.3f} s")
