#!/bin/sh
# The same analysis as a shell loop on this machine.
set -e
mkdir -p levels null
tail -n +2 subjects.csv | while IFS=, read -r subject group; do
    python3 prepare.py "counts/$subject.csv" "$group" >"levels/$subject.txt"
done
for seed in $(seq -w 500); do
    python3 permute.py "$seed" levels/*.txt >"null/$seed.txt"
done
cat null/*.txt | python3 merge.py levels/*.txt >result.csv
