# Read card_transaction.v1.csv of IBM's TabFormer data. A card number is unique only within one user.
defaults: [table, _self_]
columns:
  source: "{User}-{Card}"
  target: Merchant Name
  amount: Amount
  timestamp: "{Year}-{Month}-{Day} {Time}"
source_type: card
target_type: merchant
labels: ["Is Fraud?"]
