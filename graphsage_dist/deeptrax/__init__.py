"""DeepTrax (Bruss and others, 2019): skip-gram on random walks over the one-mode projections of a payment graph."""
