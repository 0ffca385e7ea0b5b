"""CSV, TSV and Parquet tables, and their cells."""
