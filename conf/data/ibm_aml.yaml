# Read a *_Trans.csv file of IBM's anti-money-laundering data. Two columns are named Account, so they are selected by
# position. Bank numbers vary in their leading zeros, so they are read as integers.
# Amounts stay in the currency that the column Payment Currency names.
defaults: [table, _self_]
columns:
  source: "{From Bank:d}-{#3}"
  target: "{To Bank:d}-{#5}"
  amount: Amount Paid
  timestamp: Timestamp
decimal: point
labels: [Is Laundering]
