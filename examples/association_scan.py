"""An association scan: 50,000 simulated variants, each fitted beside the same covariates."""

import numpy as np

import jaxlsq

VARIANTS, PEOPLE, CAUSAL = 50_000, 1500, [100, 20_000, 41_234]
rng = np.random.default_rng(0)

# Two populations differ in the trait and in the frequency of every variant, which a scan must not take for an effect.
population = rng.random(PEOPLE) < 0.4
frequency = (rng.uniform(0.15, 0.5, (VARIANTS, 1)) + rng.uniform(-0.1, 0.1, (VARIANTS, 2))).astype(np.float32)
frequency = frequency[:, population.astype(int)]
genotypes = sum((rng.random(frequency.shape, np.float32) < frequency).astype(np.int8) for _ in range(2))
age = rng.uniform(20, 70, PEOPLE)
trait = 0.4 * genotypes[CAUSAL].sum(0) + 1.5 * population + 0.02 * age + rng.normal(size=PEOPLE)

naive = jaxlsq.fit(genotypes[..., None], trait[None])
scan = jaxlsq.fit(genotypes[..., None], trait[None], controls=np.column_stack([age, population]))

hits = np.flatnonzero(scan.pvalues[:, 0] < 0.05 / VARIANTS)
print(f"Without controls, {(naive.pvalues[:, 1] < 0.05 / VARIANTS).sum():,} variants pass Bonferroni's threshold.")
print(f"With them, {len(hits)} do:")
for hit in hits:
    print(f"{hit:8}  effect {scan.coef[hit, 0]:.3f} ± {scan.stderr[hit, 0]:.3f}  p = {scan.pvalues[hit, 0]:.1e}")
