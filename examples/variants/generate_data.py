"""Usage: generate_data.py READS_DIRECTORY. Writes genome.fa here, and each sample's reads there. The data is random."""

import csv
import gzip
import random
import sys
from pathlib import Path

GENOME_LENGTH = 5000
READ_LENGTH = 100
READ_COUNT = 1000
VARIANT_COUNT = 5  # in each sample
SUBSTITUTIONS = dict(zip("ACGT", "GTAC", strict=True))


def write_reads(path, genome, generator):
    bases = list(genome)
    for position in generator.sample(range(READ_LENGTH, GENOME_LENGTH - READ_LENGTH), VARIANT_COUNT):
        bases[position] = SUBSTITUTIONS[bases[position]]
    with gzip.open(path, "wt") as file:
        for number in range(READ_COUNT):
            start = generator.randrange(GENOME_LENGTH - READ_LENGTH)
            file.write(f"@read{number}\n{''.join(bases[start : start + READ_LENGTH])}\n+\n{'I' * READ_LENGTH}\n")


def main():
    reads_directory = Path(sys.argv[1])
    reads_directory.mkdir(parents=True, exist_ok=True)
    genome = "".join(random.Random(0).choices("ACGT", k=GENOME_LENGTH))
    Path("genome.fa").write_text(f">chr1\n{genome}\n")
    for row in csv.DictReader(Path("samples.csv").read_text().splitlines()):
        write_reads(reads_directory / f"{row['sample']}.fq.gz", genome, random.Random(row["sample"]))


if __name__ == "__main__":
    main()
