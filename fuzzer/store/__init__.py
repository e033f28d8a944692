"""Campaign folders: Parquet files on any filesystem that pyarrow knows."""
