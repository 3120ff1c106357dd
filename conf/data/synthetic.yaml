# Generate the accounts, merchants and payments of a simulated bank.
_target_: graphsage_dist.loaders.synthetic.SyntheticBank
