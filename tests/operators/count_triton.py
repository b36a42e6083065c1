"""Counts, with no GPU, the instructions that Triton's sm_90 code spends on each kernel entry at 8 features.

    TRITON_INTERPRET=0 python tests/operators/count_triton.py [--details]

It counts everything inside the loops over columns, each as often as it repeats.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton
from compile_triton import AbsentCard, multiply, replace_launches

from torch_covshift.kernels import RBF, Matern

WARP = 32
CASES = {
    "RBF, all entries": (RBF.profile, 2, 2**10),
    "RBF, one triangle": (RBF.profile, 2, 2**15),
    "RBF, one triangle, far rows": (RBF.profile, 10, 2**15),
    "Matern 3/2, all entries": (Matern(1.5).profile, 2, 2**10),
    "Matern 3/2, one triangle": (Matern(1.5).profile, 2, 2**15),
}


def dump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def count(profile, radius, rows):
    """Instructions an entry by name, and the compiled program."""
    launches = []
    replace_launches(lambda compiled, arguments, options: launches.append((compiled, options)))
    multiply(profile, radius, torch.float32, width=8, outputs=1, rows=rows)
    compiled, options = launches[0]
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)([^;]*);", dump(compiled, "-sass"))
    code = [(int(place, 16), name, operands) for place, name, operands in listing]
    exponentials = [place for place, name, _ in code if name == "MUFU.EX2"]  # one for each entry
    jumps = [range(int(goal.split()[-1], 16), place + 1) for place, name, goal in code if name.startswith("BRA")]
    loops = sorted((loop for loop in jumps if any(place in loop for place in exponentials)), key=len)
    # The entries of a thread in one pass of each loop, from the innermost, which the compiler may have unrolled away.
    in_span = options["ROWS"] * options["SPAN"] // (WARP * options["num_warps"])
    passes = [in_span, in_span * options["SPANS"]] if "SPANS" in options else [in_span]
    passes = [sum(place in loops[0] for place in exponentials), *passes][-len(loops) :]
    assert len(passes) == len(loops)
    counts = Counter()
    for place, name, _ in code:
        counts[name.split(".")[0]] += next((1 / entries for loop, entries in zip(loops, passes) if place in loop), 0)
    assert abs(counts["MUFU"] - 1 - profile.root) < 0.01, "the loops were misread"
    return counts, compiled


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentCard(90))
    for name, case in CASES.items():
        counts, compiled = count(*case)
        print(f"{name}: {counts.total():.1f}")
        if "--details" in sys.argv:
            print("   ", ", ".join(f"{each} {number:.2f}" for each, number in counts.most_common(16)))
            print("   ", *re.findall(r"REG:\d+ STACK:\d+", dump(compiled, "-res-usage")), compiled.metadata.shared)
