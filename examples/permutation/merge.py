"""merge.py LEVELS... < NULL: prints each gene's t and its family-wise p, by the single-step max-T method."""

import sys

from permute import compute_welch_t, read_levels

null_maxima = [float(line) for line in sys.stdin]
is_treated, levels = read_levels(sys.argv[1:])
print("gene,t,p,permutations")
for gene, values in levels.items():
    t_statistic = compute_welch_t(values, is_treated)
    p_value = (1 + sum(maximum >= abs(t_statistic) for maximum in null_maxima)) / (1 + len(null_maxima))
    print(f"{gene},{t_statistic:.3f},{p_value:.4f},{len(null_maxima)}")
