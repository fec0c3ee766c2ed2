"""Runs our GPU kernels on the small cases, forward and backward, and compares nothing.

For racecheck, which needs no reference and stops with an internal error at some of cuBLAS's kernels.
"""

import argparse

import torch

import tilewright as tw
from tilewright._testing.suite import Inputs
from tilewright._tools import accuracy, catalog


def launch(subject: catalog.Subject) -> int:
    runs = [(case, dtype) for case in subject.suite.cases if case.size == "small" for dtype in case.dtypes]
    with tw.use_backend("triton"):
        for case, dtype in runs:
            accuracy.run_case(subject.function, case, Inputs(dtype, "cuda"))
    torch.cuda.synchronize()
    return len(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    catalog.add_ops_argument(parser)
    for subject in catalog.select(parser.parse_args().ops):
        print(f"{subject.name}: {launch(subject)} cases ran", flush=True)
