"""`llarp doctor`'s estimate beside a run's peak on a CPU: memory.py [the settings of `llarp train`]."""

import re
import subprocess
import sys
import tempfile

RUN = """
import resource, sys, llarp
code = llarp.main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
sys.exit(code)
"""


def printed_by(*words: str) -> str:
    done = subprocess.run([sys.executable, "-c", RUN, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"llarp {words[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        settings = [*sys.argv[1:], "device=cpu", "wandb.mode=disabled", f"run.dir={folder}"]
        said = printed_by("doctor", *settings)
        trained = printed_by("train", *settings)
    estimate = float(re.search(r"takes\s+about\s+([\d.]+)", said)[1])
    # Linux counts in KiB.
    peak = int(trained.split()[-1]) / 2**20
    print(f"estimated {estimate:.1f} GiB, and measured {peak:.2f}: {estimate / peak - 1:+.0%}")
