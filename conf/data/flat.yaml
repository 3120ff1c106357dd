# Read a table with the columns account_id, merchant_id, amount, timestamp, channel and is_fraud.
defaults: [table, _self_]
columns: {source: account_id, target: merchant_id}
target_type: merchant
