"""prepare.py COUNTS GROUP: prints the group, and then each gene with its log2 counts per million."""

import csv
import math
import sys

with open(sys.argv[1], newline="") as file:
    counts = {row["gene"]: int(row["count"]) for row in csv.DictReader(file)}
total = sum(counts.values())
print(sys.argv[2])
for gene, count in counts.items():
    print(gene, f"{math.log2((count + 0.5) / total * 1e6):.6f}")
