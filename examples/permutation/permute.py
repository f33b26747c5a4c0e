"""permute.py SEED LEVELS...: shuffles the groups 20 times, and prints the largest |t| of any gene each time."""

import math
import random
import sys


def read_levels(paths):
    """Return whether each subject was treated, and each gene's level in each subject."""
    is_treated, levels = [], {}
    for path in paths:
        with open(path) as file:
            is_treated.append(next(file).strip() == "treated")
            for gene, level in map(str.split, file):
                levels.setdefault(gene, []).append(float(level))
    return is_treated, levels


def compute_welch_t(values, is_treated):
    difference = variance = 0
    for group_label, sign in ((True, 1), (False, -1)):
        sample = [value for value, label in zip(values, is_treated, strict=True) if label == group_label]
        mean = math.fsum(sample) / len(sample)
        difference += sign * mean
        variance += math.fsum((value - mean) ** 2 for value in sample) / (len(sample) - 1) / len(sample)
    return round(difference / math.sqrt(variance), 6)


if __name__ == "__main__":
    generator = random.Random(int(sys.argv[1]))
    is_treated, levels = read_levels(sys.argv[2:])
    for _ in range(20):
        generator.shuffle(is_treated)
        print(max(abs(compute_welch_t(values, is_treated)) for values in levels.values()))
