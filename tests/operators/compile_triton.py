"""Compiles, with no GPU, what real products would launch on the compute capability given. Prints how many programs."""

import dataclasses
import itertools
import sys
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_covshift.kernels import RBF, Matern
from torch_covshift.operators.entries import RadialEntries
from torch_covshift.operators.triton import TritonOperator, operator, program

LEAST_SHARED_MEMORY = 99 * 1024  # that a block may use on any card from capability 8.0


@dataclasses.dataclass
class AbsentCard:
    capability: int

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def replace_launches(receive):
    """Each launch only compiles, and calls ``receive(compiled, arguments, options)``."""

    def compiler(function):
        def compile_instead(*arguments, **options):
            receive(function.warmup(*arguments, grid=(1,), **options), arguments, options)

        return defaultdict(lambda: compile_instead)

    operator.radial_product = compiler(program.radial_product)
    operator.radial_triangle = compiler(program.radial_triangle)


def check(compiled, arguments, options):
    assert compiled.asm["cubin"] and compiled.metadata.shared <= LEAST_SHARED_MEMORY, options
    assert "mma" in compiled.asm["ptx"] or not options["PIECES"], "the tensor cores are not used"
    assert "atom" not in compiled.asm["ptx"], "results would not repeat"
    assert compiled.metadata.enable_fp_fusion
    programs.add(compiled.hash)


def multiply(profile, radius, dtype, width, outputs, rows=2):
    a = torch.full((rows, width), radius / width**0.5, dtype=torch.float64)
    TritonOperator(RadialEntries(a, a, dtype, profile)).launch(torch.ones(rows, outputs))


if __name__ == "__main__":
    programs = set()
    triton.runtime.driver.set_active(AbsentCard(int(sys.argv[1])))
    replace_launches(check)
    profiles = [kernel.profile for kernel in (RBF(), Matern(0.5), Matern(1.5), Matern(2.5))]
    profiles += [profile.slope for profile in profiles]
    distances = [(1, torch.float32), (10, torch.float32), (50, torch.float32), (1, torch.float64)]
    for profile, distance in itertools.product(profiles, distances):
        multiply(profile, *distance, width=3, outputs=1)
    for distance, width, outputs in itertools.product(distances, (3, 32, 500), (1, 16, 32)):
        multiply(Matern(2.5).profile, *distance, width, outputs)
    for distance, width in itertools.product(distances[:2], (3, 32, 100)):
        multiply(RBF.profile, *distance, width, outputs=1, rows=2**15)
    print(len(programs))
