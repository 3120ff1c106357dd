"""The file that each kind of stored result writes last, and whose presence records that the result is complete."""

MANIFEST_FILE = "manifest.json"  # of a snapshot
FRAUD_RECORD_FILE = "fraud.json"  # of a fraud study
DRIFT_RECORD_FILE = "drift.json"  # of a drift study
