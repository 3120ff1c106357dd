# Read transactions from CSV, Parquet or Excel files.
_target_: graphsage_dist.loaders.table.Table
