# Read the simulated card payments of the Fraud Detection Handbook.
defaults: [table, _self_]
columns:
  source: CUSTOMER_ID
  target: TERMINAL_ID
  amount: TX_AMOUNT
  timestamp: TX_DATETIME
  transaction_id: TRANSACTION_ID
source_type: customer
target_type: terminal
labels: [TX_FRAUD*]
