"""Check the GPU kernel against float64 and foreach, and print a dot for each pair of dtypes that passes."""

import copy

import torch

from emapytree._kernels import Pair, cuda
from emapytree._kernels.foreach import Foreach
from emapytree._kernels.pairs import run_remaining

# Each dtype has its turn on each side. The compiled code is run for all pairs of them, in tests/simulated.
for target, source in zip(cuda.BITS, reversed(cuda.BITS)):
    torch.manual_seed(0)
    sizes = [1, cuda.BLOCK + 3, cuda.BLOCK * cuda.BLOCKS_PER_ROW + 77]
    live = [torch.randn(size).to(source) for size in sizes] + [torch.randn(cuda.BLOCK + 9).to(source)[1:]]
    old = [torch.randn(x.shape).to(target) for x in live]
    live[1][:3] = old[1][:3] = torch.tensor([-torch.inf, torch.inf, 1e-6])
    live[1][3] = torch.nan
    found = [Pair([a.clone(), a.clone()], b, True, noise_position=2**32 - 5) for a, b in zip(old, live)]
    expected = copy.deepcopy(found)
    for kernel, pairs in ((cuda.Fused, found), (Foreach, expected)):
        run_remaining(kernel(pairs, None).steps([0.1, 0.7], 5, exposed=True), [])
    for index, weight in enumerate([0.1, 0.7]):
        ours, theirs = (torch.cat([p.targets[index] for p in pairs]).double() for pairs in (found, expected))
        exact = (1 - weight) * torch.cat(old).double() + weight * torch.cat(live).double()
        eps = torch.finfo(target).eps
        torch.testing.assert_close(ours, exact, rtol=2 * eps, atol=4 * eps, equal_nan=True)
        assert target.itemsize > 2 or (ours == theirs).double().mean() > 0.998
    print(end=".")
