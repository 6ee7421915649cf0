#!/usr/bin/env python3
"""Estimate with llvm-mca how close the inner loops of the Arm micro-kernels come to the peak.

The peak is what the loop's multiplications alone would take. The models assume that every load hits the first-level
cache, so these are estimates and not measurements. A kernel is inlined in several places, and its worst copy counts.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = re.compile(r"\s*([0-9a-f]+):\s+(.*?)\s*(?://.*)?$")
BRANCH = re.compile(r"(b|bl|blr|br|ret|b\.\w+|cbn?z|tbn?z)\b")
BRANCH_TARGET = re.compile(r"0x([0-9a-f]+) <.*>$")
ITERATIONS = 200


@dataclass
class Kernel:
    name: str
    multiplication: str
    # How many of those a turn of the whole micro-tile's loop has.
    count: int
    cpus: tuple[str, ...]


KERNELS = [
    Kernel("f32", r"fmla\s.*\[", 96, ("neoverse-n1", "neoverse-v2")),
    Kernel("int8 with sdot", r"sdot\s.*\[", 96, ("neoverse-n1", "neoverse-v2")),
    Kernel("int8 with i8mm", r"usmmla\s", 96, ("neoverse-v2",)),
    Kernel("bf16", r"bfdot\s.*\[", 96, ("neoverse-v2",)),
]


def innermost_loops(disassembly: str) -> Iterator[list[str]]:
    """The instructions of each loop whose only branch is its last instruction."""
    straight: list[tuple[int, str]] = []
    for match in filter(None, map(INSTRUCTION.match, disassembly.splitlines())):
        address, text = int(match[1], 16), match[2]
        if not BRANCH.match(text):
            straight.append((address, text))
            continue
        target = BRANCH_TARGET.search(text)
        if target and straight and straight[0][0] <= int(target[1], 16) < address:
            body = [own for start, own in straight if start >= int(target[1], 16)]
            yield [*body, BRANCH_TARGET.sub("start", text)]
        straight = []


def cycles(llvm: Path, cpu: str, instructions: list[str]) -> float:
    command = [str(llvm / "llvm-mca"), "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}"]
    source = "\n".join(["start:", *instructions])
    report = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="an optimised program or library for aarch64 that has the kernels")
    parser.add_argument("--llvm", type=Path, required=True, help="the folder of llvm-objdump and llvm-mca")
    parser.add_argument("--need", type=float, default=0, help="fail if a share of the peak is lower")
    args = parser.parse_args()

    command = [str(args.llvm / "llvm-objdump"), "--disassemble", "--no-show-raw-insn", str(args.binary)]
    loops = list(innermost_loops(subprocess.run(command, capture_output=True, text=True, check=True).stdout))
    shares = []
    for kernel in KERNELS:
        copies = [(loop, [text for text in loop if re.match(kernel.multiplication, text)]) for loop in loops]
        copies = [(loop, products) for loop, products in copies if len(products) == kernel.count]
        if not copies:
            sys.exit(f"no loop has the {kernel.count} multiplications of {kernel.name}")
        for cpu in kernel.cpus:
            peak = cycles(args.llvm, cpu, copies[0][1])
            worst = max(cycles(args.llvm, cpu, loop) for loop, _ in copies)
            shares.append(peak / worst)
            print(f"{kernel.name:15} {cpu}: {worst:5.1f} cycles, {shares[-1]:.0%} of the peak ({len(copies)} copies)")
    sys.exit(0 if min(shares) >= args.need else 1)


if __name__ == "__main__":
    main()
