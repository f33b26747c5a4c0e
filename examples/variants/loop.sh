#!/bin/bash
# Usage: loop.sh READS_DIRECTORY. Computes the cohort.vcf of pipeline.toml on this machine, one sample at a time.
set -euo pipefail

mkdir -p ref bam calls
cp genome.fa ref
bwa index ref/genome.fa
samtools faidx ref/genome.fa
tail -n +2 samples.csv | while read -r sample; do
    bwa mem -R "@RG\tID:$sample\tSM:$sample" ref/genome.fa "$1/$sample.fq.gz" | samtools sort -o "bam/$sample.bam"
    bcftools mpileup --no-version -Ou -f ref/genome.fa "bam/$sample.bam" |
        bcftools call --no-version -mv -Ob -o "calls/$sample.bcf"
    bcftools index -f "calls/$sample.bcf"
done
bcftools merge --no-version calls/*.bcf >cohort.vcf
