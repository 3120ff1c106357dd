"""The names of the files in a study, which is the output directory of one fraud experiment."""

from pathlib import Path

ALERTS_FILE = "alerts.parquet"
ALERTS_CSV_FILE = "alerts.csv"
REPORT_FILE = "report.html"
EMBEDDINGS_FILE = "embeddings.npy"  # (nodes, dimensions) at the last cutoff, with NaN for later nodes
FLOWS_FILE = "flows.npy"  # the same for the flow features; only with `features.flows`
EMBEDDING_RUN_DIRECTORY = "embeddings"  # the training run of the unsupervised model
SCORES_DIRECTORY = "scores"  # a Parquet file for each time that `refresh` or `promote` scored newer data


def get_split_directory(study_directory: Path, split_index: int) -> Path:
    """Return the directory with the models of one train/test split."""
    return study_directory / f"split-{split_index}"


def count_splits(study_directory: Path) -> int:
    """Return the number of train/test splits: one for a split by time, or one for each cross-validation fold."""
    return len(list(study_directory.glob("split-[0-9]*")))
